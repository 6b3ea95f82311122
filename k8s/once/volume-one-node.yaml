# In place of volume.yaml, for a kind cluster. Its storage offers only this mode, which one node's pods can share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shared
  namespace: forge-ray
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
