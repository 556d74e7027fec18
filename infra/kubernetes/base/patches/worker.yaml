# What every pod that the deployer makes has.
apiVersion: v1
kind: PodTemplate
metadata: {name: each}
template:
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false
    securityContext:
      {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
    volumes: [{name: data, emptyDir: {}}, {name: tmp, emptyDir: {}}]
    containers:
      - name: main
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
        volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
        envFrom: [{configMapRef: {name: settings}}]
        env:
          - name: GAUNTLET_SERVICE_TOKEN
            valueFrom: {secretKeyRef: {name: gauntlet, key: GAUNTLET_SERVICE_TOKEN}}
