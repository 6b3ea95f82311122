# For kube-prometheus-stack, installed as the release "monitoring". The alerts come from prometheus-rule.sh.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: forge-ray
resources:
  - pod-monitor.yaml
configMapGenerator:
  - name: grafana-dashboard
    files: [forge-ray.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
