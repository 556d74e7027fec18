# Each replica takes one NVIDIA GPU, or on vLLM as many as it asks for.
# The nodes need NVIDIA's device plugin and GPU feature discovery.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - GAUNTLET_GPU_RESOURCE=nvidia.com/gpu

patches:
  - patch: |
      apiVersion: v1
      kind: PodTemplate
      metadata: {name: gauntlet-replica, namespace: gauntlet}
      template:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - {name: main, image: gauntlet-inference-cuda}
  - patch: |
      apiVersion: v1
      kind: PodTemplate
      metadata: {name: gauntlet-vllm-replica, namespace: gauntlet}
      template:
        spec:
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
