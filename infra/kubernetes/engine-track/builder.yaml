apiVersion: apps/v1
kind: Deployment
metadata: {name: builder}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: builder}
  template:
    metadata:
      labels: {app.kubernetes.io/component: builder}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: main
          image: gauntlet-builder
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: builder}
spec:
  selector: {app.kubernetes.io/component: builder}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: builder}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: builder}
