# jobs/tiny.py on two CPU workers, for a kind cluster of one node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
images:
  - {name: forge-ray, newTag: 0.1.0-ray2.61.0-py3.14-cpu}
patches:
  - target: {kind: RayJob}
    path: small.yaml
