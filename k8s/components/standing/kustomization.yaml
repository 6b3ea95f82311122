# Keeps the RayJob's cluster and drops its job. List it last: other patches address the RayJob.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayJob}
    options: {allowKindChange: true, allowNameChange: true}
    patch: |
      - {op: move, from: /spec/rayClusterSpec, path: /cluster}
      - {op: move, from: /cluster, path: /spec}
      - {op: replace, path: /kind, value: RayCluster}
      - {op: replace, path: /metadata/name, value: standing}
      - {op: replace, path: /spec/workerGroupSpecs/0/minReplicas, value: 0}
      # The autoscaler owns this field, and a later `kubectl apply` must not reset it.
      - {op: remove, path: /spec/workerGroupSpecs/0/replicas}
