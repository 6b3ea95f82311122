#!/bin/sh
# Prints alerts.yaml as a PrometheusRule, for `kubectl apply -f -`. kustomize cannot nest a plain file.
set -eu
cat <<HEADER
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: forge-ray
  namespace: forge-ray
  labels: {release: monitoring}
spec:
HEADER
sed 's/^/  /' "$(dirname "$0")/alerts.yaml"
