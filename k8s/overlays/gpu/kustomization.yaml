# jobs/llama_1b.py on 2 to 8 spot GPUs of 40 GB or more, with a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
# components:
#   - ../../components/gpu-type      # only the type of GPU that is named there
#   - ../../components/lone-replica  # for cluster.min_workers=1, or smaller GPUs
images:
  # The other GPU overlays build on this one, so your registry goes here only.
  - {name: forge-ray, newName: registry.example.com/forge-ray, newTag: 0.1.0-ray2.61.0-py3.14}
