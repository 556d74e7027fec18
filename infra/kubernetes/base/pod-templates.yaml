# The deployer makes its pods from these. To the first container it adds arguments, a port, probes, and the memory, disk
# and GPU that the model needs. Anything else that a pod may have can be patched in, and running replicas then roll.
apiVersion: v1
kind: PodTemplate
metadata: {name: gauntlet-replica}
template:
  metadata:
    labels: {app.kubernetes.io/component: replica}
  spec:
    containers:
      - name: main
        image: gauntlet-inference
        # It takes one thread for each core of its limit.
        resources: {limits: {cpu: "4"}}
---
# The first container fetches the model, runs the reward model on the CPU, and writes the script that starts vLLM. The
# second gets the GPUs, and none of the platform's secrets.
apiVersion: v1
kind: PodTemplate
metadata: {name: gauntlet-vllm-replica}
template:
  metadata:
    labels: {app.kubernetes.io/component: replica}
  spec:
    volumes: [{name: engine, emptyDir: {}}, {name: shared-memory, emptyDir: {medium: Memory}}]
    containers:
      - name: main
        image: gauntlet-inference
        resources: {limits: {cpu: "4"}}
        volumeMounts: [{name: engine, mountPath: /run/engine}]
      - name: engine
        image: vllm/vllm-openai:v0.32.0
        workingDir: /run/engine
        command:
          - sh
          - -c
          - |
            trap exit TERM
            nvidia-smi --query-gpu=name,memory.total --format=csv,noheader,nounits >gpus
            until [ -e start ]; do sleep 1; done
            exec sh start
        resources: {requests: {cpu: "4"}}
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        env:
          - {name: HOME, value: /tmp}
          # PyTorch looks up the user's name, and the image has none for this id.
          - {name: USER, value: vllm}
          - name: VLLM_HOST_IP
            valueFrom: {fieldRef: {fieldPath: status.podIP}}
        volumeMounts:
          - {name: data, mountPath: /data, readOnly: true}
          - {name: tmp, mountPath: /tmp}
          - {name: engine, mountPath: /run/engine}
          - {name: shared-memory, mountPath: /dev/shm}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: gauntlet-relay}
template:
  metadata:
    labels: {app.kubernetes.io/component: relay}
  spec:
    containers:
      - name: main
        image: gauntlet-inference
        resources: {requests: {cpu: 100m}}
---
apiVersion: v1
kind: PodTemplate
metadata: {name: gauntlet-quantize-job}
template:
  metadata:
    labels: {app.kubernetes.io/component: quantize-job}
    # Its work cannot be resumed.
    annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
  spec:
    containers:
      - name: main
        image: gauntlet-quantizer
        resources: {limits: {cpu: "4"}}
        env:
          - name: HF_TOKEN
            valueFrom: {secretKeyRef: {name: gauntlet, key: HF_TOKEN, optional: true}}
