# Workers run only on one type of GPU. `kubectl get nodes -L nvidia.com/gpu.product` lists yours.
# To start nodes from zero, use a label that your autoscaler knows instead, such as
#   cloud.google.com/gke-accelerator: nvidia-h100-80gb
#   karpenter.k8s.aws/instance-gpu-name: h100
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayJob}
    patch: |
      - op: add
        path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/nodeSelector
        value:
          nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
