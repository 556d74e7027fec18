apiVersion: apps/v1
kind: Deployment
metadata: {name: stress}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: stress}
  template:
    metadata:
      labels: {app.kubernetes.io/component: stress}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: gauntlet-stress
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata: {name: stress}
spec:
  selector: {app.kubernetes.io/component: stress}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: stress}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: stress}
