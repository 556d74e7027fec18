apiVersion: apps/v1
kind: Deployment
metadata: {name: quantizer}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: quantizer}
  template:
    metadata:
      labels: {app.kubernetes.io/component: quantizer}
    spec:
      serviceAccountName: artifacts
      containers:
        - name: main
          image: gauntlet-quantizer
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: quantizer}
spec:
  selector: {app.kubernetes.io/component: quantizer}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: quantizer}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: quantizer}
