apiVersion: v1
kind: Namespace
metadata:
  name: gauntlet
  labels:
    # The deployer may make pods, so this is what keeps those from being privileged.
    pod-security.kubernetes.io/enforce: restricted
