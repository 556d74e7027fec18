apiVersion: apps/v1
kind: Deployment
metadata: {name: campaigns}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: campaigns}
  template:
    metadata:
      labels: {app.kubernetes.io/component: campaigns}
    spec:
      serviceAccountName: artifacts
      containers:
        - name: main
          image: gauntlet-campaigns
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: campaigns}
spec:
  selector: {app.kubernetes.io/component: campaigns}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: campaigns}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: campaigns}
