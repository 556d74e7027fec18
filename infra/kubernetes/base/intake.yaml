apiVersion: apps/v1
kind: Deployment
metadata: {name: intake}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: intake}
  template:
    metadata:
      labels: {app.kubernetes.io/component: intake}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: gauntlet-intake
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: intake}
spec:
  selector: {app.kubernetes.io/component: intake}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: intake}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: intake}
