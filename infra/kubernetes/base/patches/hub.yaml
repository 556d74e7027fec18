apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: gauntlet, key: HF_TOKEN, optional: true}}
