# What the pods have in common. Each gets only those keys of the Secret that it needs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: service.yaml
    target: {kind: Deployment}
  - path: records.yaml
    target: {kind: Deployment, name: campaigns|deployer|gateway|intake|ranking}
  - path: bucket.yaml
    target: {kind: Deployment, name: campaigns|deployer|quantizer}
  - path: hub.yaml
    target: {kind: Deployment, name: campaigns|intake|quantizer|ranking|stress}
  - path: worker.yaml
    target: {kind: PodTemplate}
  - path: worker-bucket.yaml
    target: {kind: PodTemplate, name: gauntlet-replica|gauntlet-vllm-replica|gauntlet-quantize-job|gauntlet-build-job}
