# Who may call whom. What leaves the pods is not limited, since where your database, bucket and hub are is not known here.
#
# This first policy closes every pod to all but the namespaces that have the label, such as that of Prometheus.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: monitoring}
spec:
  podSelector: {}
  ingress:
    - ports: [{port: api}]
      from:
        - namespaceSelector:
            matchLabels: {gauntlet/monitoring: "true"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: gateway}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [gateway]}]
  ingress:
    - ports: [{port: api}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: services}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [deployer, intake, quantizer, ranking, stress]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [gateway, intake, quantizer, ranking, stress]}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: replicas}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [replica, relay]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [deployer, gateway, intake, ranking, stress]}]
---
# The pods of a replica that spans nodes reach each other on ports that vLLM and NCCL choose.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: spanning-replicas}
spec:
  podSelector:
    matchLabels: {gauntlet/spans-nodes: "true"}
  ingress:
    - from:
        - podSelector:
            matchLabels: {gauntlet/spans-nodes: "true"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: jobs}
spec:
  podSelector:
    matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [quantize-job]}]
  ingress:
    - ports: [{port: api}]
      from:
        - podSelector:
            matchExpressions: [{key: app.kubernetes.io/component, operator: In, values: [quantizer]}]
