apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      # A little longer than it gives its open streams.
      terminationGracePeriodSeconds: 135
      containers:
        - name: main
          image: gauntlet-gateway
          resources:
            requests: {cpu: 500m, memory: 128Mi}
            limits: {memory: 2Gi}
          env:
            - name: GAUNTLET_ADMIN_KEY
              valueFrom: {secretKeyRef: {name: gauntlet, key: GAUNTLET_ADMIN_KEY}}
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app.kubernetes.io/component: gateway}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: gateway}
