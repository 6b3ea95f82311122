# jobs/llama_1b.py on 1 to 8 spot GPUs, with a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  # The other GPU overlays build on this one, so your registry goes here only.
  - {name: forge-ray, newName: registry.example.com/forge-ray, newTag: 0.1.0-ray2.61.0-py3.11}
