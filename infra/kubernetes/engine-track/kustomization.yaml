# The engine track. List it before the component tls, and set GAUNTLET_REGISTRY.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
namespace: gauntlet
labels:
  - pairs: {app.kubernetes.io/part-of: gauntlet}

resources:
  - admission.yaml
  - network.yaml
  - pod-templates.yaml
  - builder.yaml
  - campaigns.yaml
components:
  - ../base/patches

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - GAUNTLET_BUILDER=builder:7070
      - GAUNTLET_CAMPAIGNS=campaigns:7070

patches:
  # No Pod Security level allows what a sandbox needs, so admission.yaml takes over from the level `restricted`.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: gauntlet
        labels: {pod-security.kubernetes.io/enforce: privileged, gauntlet/sandboxes: "true"}
  # Bubblewrap makes namespaces and mounts /proc. A pod may do that only with these settings, and its own user
  # namespace keeps them from giving it any right on the node.
  - target: {kind: PodTemplate, name: gauntlet-build-job|gauntlet-race-job}
    patch: |
      apiVersion: v1
      kind: PodTemplate
      metadata: {name: each}
      template:
        spec:
          hostUsers: false
          volumes: [{name: registry, secret: {secretName: gauntlet-registry, optional: true}}]
          containers:
            - name: main
              securityContext: {procMount: Unmasked, seccompProfile: {type: Unconfined}, appArmorProfile: {type: Unconfined}}
              volumeMounts: [{name: registry, mountPath: /run/registry, readOnly: true}]
              env: [{name: REGISTRY_AUTH_FILE, value: /run/registry/.dockerconfigjson}]
  # The builder itself only deletes images.
  - target: {kind: Deployment, name: builder}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: each}
      spec:
        template:
          spec:
            volumes: [{name: registry, secret: {secretName: gauntlet-registry, optional: true}}]
            containers:
              - name: main
                volumeMounts: [{name: registry, mountPath: /run/registry, readOnly: true}]
                env: [{name: REGISTRY_AUTH_FILE, value: /run/registry/.dockerconfigjson}]
