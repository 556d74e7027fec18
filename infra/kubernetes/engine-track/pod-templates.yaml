# The deployer adds the memory and the disk, from the campaign's caps. Patch in an image or a volume with your toolchains.
apiVersion: v1
kind: PodTemplate
metadata: {name: gauntlet-build-job}
template:
  metadata:
    labels: {app.kubernetes.io/component: build-job}
    annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
  spec:
    containers:
      - name: main
        image: gauntlet-builder
        resources: {limits: {cpu: "4"}}
---
# Its requests equal its limits, so under the kubelet's static CPU policy it has its cores to itself.
apiVersion: v1
kind: PodTemplate
metadata: {name: gauntlet-race-job}
template:
  metadata:
    labels: {app.kubernetes.io/component: race-job}
    annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
  spec:
    containers:
      - name: main
        image: gauntlet-stress
        resources: {limits: {cpu: "4"}}
        env:
          # Other pods' work on the node is no reason to wait.
          - {name: GAUNTLET_QUIET_WAIT, value: "0"}
          - name: HF_TOKEN
            valueFrom: {secretKeyRef: {name: gauntlet, key: HF_TOKEN, optional: true}}
