# Policies add up: this one closes every pod in the namespace, and the others open what is needed.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray
spec:
  podSelector: &ray
    matchExpressions:
      - {key: forge-ray/role, operator: In, values: [head, worker]}
  policyTypes: [Ingress]
  ingress:
    # Ray, NCCL and gloo choose their ports as they start.
    - from:
        - podSelector: *ray
    - from:
        - podSelector:
            matchLabels: {forge-ray/role: submitter}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay}
      ports:
        - port: 8265
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: 8080
---
# MLflow has no login, and only the driver talks to it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: mlflow
spec:
  podSelector:
    matchLabels: {forge-ray/role: mlflow}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {forge-ray/role: head}
      ports:
        - port: 5000
