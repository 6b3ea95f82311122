apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forge-ray
resources:
  - namespace.yaml
  - network.yaml
  - volume.yaml
  - mlflow.yaml
  - rayjob.yaml
