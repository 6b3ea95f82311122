# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a run without steps is stalled, unless its steps are that slow
    interval: 1m
    input_series:
      - {series: 'ray_forge_seconds_since_step{run="stuck"}', values: 0+60x15}
      - {series: 'ray_forge_smoothed_step_time{run="stuck"}', values: 2x15}
      - {series: 'ray_forge_seconds_since_step{run="never-began"}', values: 0+60x15}
      - {series: 'ray_forge_seconds_since_step{run="slow"}', values: 0+60x15}
      - {series: 'ray_forge_smoothed_step_time{run="slow"}', values: 300x15}
      - {series: 'ray_forge_seconds_since_step{run="healthy"}', values: 1x15}
    alert_rule_test:
      - {eval_time: 9m, alertname: ForgeRayStalled}
      - eval_time: 15m
        alertname: ForgeRayStalled
        exp_alerts:
          - exp_labels: {run: stuck, severity: critical}
            exp_annotations: {summary: stuck has made no step for 15m 0s.}
          - exp_labels: {run: never-began, severity: critical}
            exp_annotations: {summary: never-began has made no step for 15m 0s.}

  - name: a lasting straggler is named, rank 0 too
    interval: 1m
    input_series:
      - {series: 'ray_forge_cluster_slowest_rank{run="a"}', values: 0x10}
      - {series: 'ray_forge_cluster_slowest_rank{run="brief"}', values: 3 3 stale}
    alert_rule_test:
      - {eval_time: 3m, alertname: ForgeRayStraggler}
      - eval_time: 6m
        alertname: ForgeRayStraggler
        exp_alerts:
          - exp_labels: {run: a, severity: warning}
            exp_annotations: {summary: a waits for rank 0.}

  - name: a run that stays bound by its network is told what would help
    interval: 1m
    input_series:
      - {series: 'ray_forge_smoothed_network_share{run="bound"}', values: 0.6x20}
      - {series: 'ray_forge_cluster_network_bound{run="bound"}', values: 1x20}
      - {series: 'ray_forge_cluster_network_gbit_per_sec{run="bound"}', values: 9.4x20}
      - {series: 'ray_forge_smoothed_network_share{run="brief"}', values: 0.6x5 0.1x15}
      - {series: 'ray_forge_cluster_network_bound{run="brief"}', values: 1x5 0x15}
      - {series: 'ray_forge_cluster_network_gbit_per_sec{run="brief"}', values: 90x20}
    alert_rule_test:
      - {eval_time: 10m, alertname: ForgeRayNetworkBound}
      - eval_time: 16m
        alertname: ForgeRayNetworkBound
        exp_alerts:
          - exp_labels: {run: bound, severity: warning}
            exp_annotations:
              summary: bound is bound by its network, which takes 60% of a step.
              description: >-
                Gradients travel at 9.4 Gbit/s. A larger train.global_batch would help, since the traffic is per step.
                So would fewer and larger nodes, or a faster link.

  - name: MFU is low when it has fallen, or on a GPU
    interval: 1m
    input_series:
      - {series: 'ray_forge_smoothed_mfu{run="fell"}', values: 0.45x60 0.25x20}
      - {series: 'ray_forge_smoothed_mfu{run="healthy"}', values: 0.45x80}
      - {series: 'ray_forge_smoothed_mfu{run="cpu"}', values: 0.1x80}
      - {series: 'ray_forge_smoothed_mfu{run="gpu"}', values: 0.1x80}
      - {series: 'ray_forge_gpu_reserved_gb{run="gpu"}', values: 40x80}
    alert_rule_test:
      - eval_time: 80m
        alertname: ForgeRayLowMfu
        exp_alerts:
          - exp_labels: {run: fell, severity: warning}
            exp_annotations: {summary: fell is down to an MFU of 25%.}
          - exp_labels: {run: gpu, severity: warning}
            exp_annotations: {summary: gpu is down to an MFU of 10%.}

  - name: memory near full
    interval: 1m
    input_series:
      - {series: 'ray_forge_gpu_max_active_share{run="full"}', values: 0.97x10}
      - {series: 'ray_forge_gpu_max_active_share{run="healthy"}', values: 0.85x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: ForgeRayMemoryNearFull
        exp_alerts:
          - exp_labels: {run: full, severity: warning}
            exp_annotations: {summary: full uses 97% of a GPU's memory.}

  - name: a loss spike fires at once and clears
    interval: 1m
    input_series:
      - {series: 'ray_forge_seconds_since_spike{run="a"}', values: _x5 5+60x15}
    alert_rule_test:
      - {eval_time: 4m, alertname: ForgeRayLossSpike}
      - eval_time: 5m
        alertname: ForgeRayLossSpike
        exp_alerts:
          - exp_labels: {run: a, severity: warning}
            exp_annotations: {summary: a had a loss spike. forge-ray status names the step.}
      - {eval_time: 18m, alertname: ForgeRayLossSpike}

  - name: snapshots that keep failing, unless the steps are that slow
    interval: 1m
    input_series:
      - {series: 'ray_forge_cluster_snapshot_age_sec{run="failing"}', values: 0+60x30}
      - {series: 'ray_forge_cluster_snapshot_age_sec{run="healthy"}', values: 90x30}
      - {series: 'ray_forge_cluster_snapshot_age_sec{run="slow"}', values: 0+60x30}
      - {series: 'ray_forge_smoothed_step_time{run="slow"}', values: 900x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: ForgeRaySnapshotsFailing}
      - eval_time: 30m
        alertname: ForgeRaySnapshotsFailing
        exp_alerts:
          - exp_labels: {run: failing, severity: warning}
            exp_annotations: {summary: The newest snapshot of failing is 30m 0s old.}

  - name: saves that keep failing, by the run's own interval
    interval: 1m
    input_series:
      - {series: 'ray_forge_cluster_checkpoint_age_sec{run="failing"}', values: 0+60x40 30x5}
      - {series: 'ray_forge_checkpoint_interval_sec{run="failing"}', values: 600x45}
      - {series: 'ray_forge_cluster_checkpoint_age_sec{run="hourly"}', values: 0+60x45}
      - {series: 'ray_forge_checkpoint_interval_sec{run="hourly"}', values: 3600x45}
      - {series: 'ray_forge_checkpoint_interval_sec{run="only-watched"}', values: 600x45}
    alert_rule_test:
      - {eval_time: 30m, alertname: ForgeRaySavesFailing}
      - eval_time: 40m
        alertname: ForgeRaySavesFailing
        exp_alerts:
          - exp_labels: {run: failing, severity: critical}
            exp_annotations: {summary: The newest checkpoint of failing is 40m 0s old.}
      - {eval_time: 42m, alertname: ForgeRaySavesFailing}
