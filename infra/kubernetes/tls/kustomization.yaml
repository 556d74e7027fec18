# TLS on every port, from the Secret gauntlet-tls: tls.crt for the name gauntlet.internal, tls.key and ca.crt.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: settings
    behavior: merge
    literals:
      - GAUNTLET_TLS_CERT=/run/tls/tls.crt
      - GAUNTLET_TLS_KEY=/run/tls/tls.key
      - GAUNTLET_TLS_CA=/run/tls/ca.crt

patches:
  - target: {kind: Deployment}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: each}
      spec:
        template:
          spec:
            volumes: [{name: tls, secret: {secretName: gauntlet-tls}}]
            containers:
              - name: main
                volumeMounts: [{name: tls, mountPath: /run/tls, readOnly: true}]
                startupProbe: {httpGet: {scheme: HTTPS}}
                readinessProbe: {httpGet: {scheme: HTTPS}}
                livenessProbe: {httpGet: {scheme: HTTPS}}
  - target: {kind: PodTemplate}
    patch: |
      apiVersion: v1
      kind: PodTemplate
      metadata: {name: each}
      template:
        spec:
          volumes: [{name: tls, secret: {secretName: gauntlet-tls}}]
          containers:
            - name: main
              volumeMounts: [{name: tls, mountPath: /run/tls, readOnly: true}]
