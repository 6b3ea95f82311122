# Runs and datasets. Every pod mounts it at /shared. It belongs to no overlay, so it outlives them all.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
  namespace: forge-ray
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
