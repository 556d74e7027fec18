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
