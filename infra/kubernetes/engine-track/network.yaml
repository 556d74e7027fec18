# These add to the base's policies. No pod takes calls from a job.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: campaigns}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [campaigns]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [gateway, ranking]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: called-by-campaigns}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [builder, ranking, stress]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [campaigns]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: called-by-builder}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [build-job, deployer]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [builder]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: race-jobs}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [race-job]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [stress]}]
