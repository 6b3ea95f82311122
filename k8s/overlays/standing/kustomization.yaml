# A cluster for `ray job submit`, with 0 to 8 spot GPUs and a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
components:
  - ../../components/lone-replica  # a submitted job may run on one GPU
  # For a bucket, put ../../components/s3 first.
  - ../../components/standing
