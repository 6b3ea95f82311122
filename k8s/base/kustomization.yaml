apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forge-ray
# `kubectl delete -k` deletes all that is listed here, so the namespace and the shared volume are not.
resources:
  - network.yaml
  - mlflow.yaml
  - rayjob.yaml
