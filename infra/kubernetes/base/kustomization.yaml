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
components:
  - patches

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
