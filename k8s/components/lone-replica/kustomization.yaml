# Room for the snapshots that jobs/llama_1b.py takes while it has one replica: on one GPU, or on small ones.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/rayClusterSpec/workerGroupSpecs/0/rayStartParams/object-store-memory
        value: "36507222016"  # 34 GiB
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources/requests/memory, value: 80Gi}
      - {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/memory, value: 80Gi}
