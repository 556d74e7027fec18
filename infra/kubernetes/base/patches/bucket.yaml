# Without these keys, the service account's cloud identity is used.
apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: gauntlet, key: AWS_ACCESS_KEY_ID, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: gauntlet, key: AWS_SECRET_ACCESS_KEY, optional: true}}
