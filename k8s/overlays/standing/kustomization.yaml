# A cluster for `ray job submit`, with 0 to 8 spot GPUs and a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
components:
  # For a bucket, put ../../components/s3 first.
  - ../../components/standing
