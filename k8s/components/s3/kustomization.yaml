# No shared volume: run.storage and data.path are in a bucket.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: remove, path: /spec/rayClusterSpec/headGroupSpec/template/spec/volumes}
      - {op: remove, path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/volumeMounts}
      - {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/volumes}
      - {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/volumeMounts}
