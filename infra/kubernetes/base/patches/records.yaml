apiVersion: apps/v1
kind: Deployment
metadata: {name: each}
spec:
  template:
    spec:
      containers:
        - name: main
          env:
            - name: GAUNTLET_DATABASE_URL
              valueFrom: {secretKeyRef: {name: gauntlet, key: GAUNTLET_DATABASE_URL}}
            - name: GAUNTLET_REDIS_URL
              valueFrom: {secretKeyRef: {name: gauntlet, key: GAUNTLET_REDIS_URL, optional: true}}
