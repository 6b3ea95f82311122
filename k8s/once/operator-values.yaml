# Values for KubeRay's Helm chart.
env:
  # A RayJob whose head has not answered for this long fails, and is never retried. The default of 300 s
  # is less than it can take to replace a node, so this leaves the decision to the job's backoffLimit.
  - {name: RAYJOB_STATUS_CHECK_TIMEOUT_SECONDS, value: "86400"}
