apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: ray
  labels: {release: monitoring}
spec:
  selector:
    matchExpressions:
      - {key: forge-ray/role, operator: In, values: [head, worker]}
  podMetricsEndpoints:
    - port: metrics
      interval: 10s  # as often as Ray exports
      authorization:
        credentials: {name: ray-token, key: auth_token}
