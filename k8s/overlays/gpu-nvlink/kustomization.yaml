# jobs/llama_8b.py on 1 to 8 spot nodes, each with 8 GPUs of 80 GB and NVLink, and a shared volume.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
components:
  - ../../components/gpu-type
patches:
  - target: {kind: RayJob}
    path: whole-nodes.yaml
