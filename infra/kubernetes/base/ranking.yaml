apiVersion: apps/v1
kind: Deployment
metadata: {name: ranking}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: ranking}
  template:
    metadata:
      labels: {app.kubernetes.io/component: ranking}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: gauntlet-ranking
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 4Gi}
---
apiVersion: v1
kind: Service
metadata: {name: ranking}
spec:
  selector: {app.kubernetes.io/component: ranking}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ranking}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: ranking}
