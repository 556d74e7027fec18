# What every service has.
apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  replicas: 2
  template:
    spec:
      enableServiceLinks: false
      securityContext:
        {runAsNonRoot: true, runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {}
          matchLabelKeys: [app.kubernetes.io/component]
      volumes: [{name: data, emptyDir: {}}, {name: tmp, emptyDir: {}}]
      containers:
        - name: main
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: data, mountPath: /data}, {name: tmp, mountPath: /tmp}]
          envFrom: [{configMapRef: {name: settings}}]
          env:
            - {name: GAUNTLET_LISTEN, value: "0.0.0.0:7070"}
            - name: GAUNTLET_SERVICE_TOKEN
              valueFrom: {secretKeyRef: {name: gauntlet, key: GAUNTLET_SERVICE_TOKEN}}
          ports: [{name: api, containerPort: 7070}]
          # Migrations come before the first answer.
          startupProbe: {httpGet: {path: /health, port: api}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /health, port: api}, periodSeconds: 5, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: api}, periodSeconds: 10, timeoutSeconds: 5}
          # It goes on listening until its Service has stopped sending to it.
          lifecycle: {preStop: {sleep: {seconds: 3}}}
          terminationMessagePolicy: FallbackToLogsOnError
