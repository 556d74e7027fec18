# Without these keys, the service account's cloud identity is used.
apiVersion: v1
kind: PodTemplate
metadata: {name: each}
template:
  spec:
    serviceAccountName: artifacts
    containers:
      - name: main
        env:
          - name: AWS_ACCESS_KEY_ID
            valueFrom: {secretKeyRef: {name: gauntlet, key: AWS_ACCESS_KEY_ID, optional: true}}
          - name: AWS_SECRET_ACCESS_KEY
            valueFrom: {secretKeyRef: {name: gauntlet, key: AWS_SECRET_ACCESS_KEY, optional: true}}
