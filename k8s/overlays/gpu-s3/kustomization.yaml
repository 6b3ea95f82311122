# jobs/llama_1b.py on 2 to 8 spot GPUs, with data and runs in a bucket.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
components:
  - ../../components/s3
patches:
  - target: {kind: RayJob}
    patch: |
      - op: replace
        path: /spec/entrypoint
        value: python jobs/llama_1b.py data.path=s3://YOUR_BUCKET/dclm run.storage=s3://YOUR_BUCKET/runs cluster.min_workers=2
