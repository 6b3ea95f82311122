# Apply this once, by itself. Deleting it deletes the volumes with your runs and MLflow's database.
apiVersion: v1
kind: Namespace
metadata:
  name: forge-ray
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
