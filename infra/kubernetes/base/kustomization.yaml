# The whole platform, in a namespace that it has to itself. ../example is an overlay to start from.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gauntlet
labels:
  - pairs: {app.kubernetes.io/part-of: gauntlet}

resources:
  - namespace.yaml
  - accounts.yaml
  - network.yaml
  - pod-templates.yaml
  - deployer.yaml
  - gateway.yaml
  - intake.yaml
  - quantizer.yaml
  - ranking.yaml
  - stress.yaml

configMapGenerator:
  - name: settings
    literals:
      - GAUNTLET_DEPLOYER=deployer:7070
      - GAUNTLET_INTAKE=intake:7070
      - GAUNTLET_QUANTIZER=quantizer:7070
      - GAUNTLET_RANKING=ranking:7070
      - GAUNTLET_STRESS=stress:7070
      - GAUNTLET_JOB_DEPLOYER=deployer:7070
      - GAUNTLET_KUBERNETES=true

# Each pod gets only those keys of the Secret that it needs.
patches:
  - path: patches/service.yaml
    target: {kind: Deployment}
  - path: patches/records.yaml
    target: {kind: Deployment, name: deployer|gateway|intake|ranking}
  - path: patches/bucket.yaml
    target: {kind: Deployment, name: deployer|quantizer}
  - path: patches/hub.yaml
    target: {kind: Deployment, name: intake|quantizer|ranking|stress}
  - path: patches/worker.yaml
    target: {kind: PodTemplate}
  - path: patches/worker-bucket.yaml
    target: {kind: PodTemplate, name: gauntlet-replica|gauntlet-vllm-replica|gauntlet-quantize-job}
