apiVersion: apps/v1
kind: Deployment
metadata: {name: deployer}
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: deployer}
  template:
    metadata:
      labels: {app.kubernetes.io/component: deployer}
    spec:
      serviceAccountName: deployer
      containers:
        - name: main
          image: gauntlet-deployer
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 1Gi}
---
apiVersion: v1
kind: Service
metadata: {name: deployer}
spec:
  selector: {app.kubernetes.io/component: deployer}
  ports: [{name: api, port: 7070, targetPort: api}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: deployer}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: deployer}
