groups:
  - name: forge-ray
    rules:
      - alert: ForgeRayStalled
        # Ten minutes allow for a compile or a regroup; slow steps get ten steps' time.
        expr: |
          max by (run) (ray_forge_seconds_since_step) > 600
          unless max by (run) (ray_forge_seconds_since_step) < 10 * max by (run) (ray_forge_smoothed_step_time)
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.run }} has made no step for {{ $value | humanizeDuration }}."

      - alert: ForgeRayStraggler
        # The rank is exported only while the hub is sure of it.
        expr: max by (run) (ray_forge_cluster_slowest_rank)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} waits for rank {{ $value }}."

      - alert: ForgeRayNetworkBound
        # The hub decides, so that the alert, the log and `status` agree.
        expr: |
          max by (run) (ray_forge_smoothed_network_share)
          and max by (run) (ray_forge_cluster_network_bound) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is bound by its network, which takes {{ $value | humanizePercentage }} of a step."
          description: >-
            {{ with printf "max(ray_forge_cluster_network_gbit_per_sec{run=%q})" $labels.run | query -}}
            Gradients travel at {{ . | first | value | printf "%.3g" }} Gbit/s. {{ end -}}
            A larger train.global_batch would help, since the traffic is per step.
            So would fewer and larger nodes, or a faster link.

      - alert: ForgeRayLowMfu
        # Far below the run's own usual level, or low for any GPU run.
        expr: |
          max by (run) (ray_forge_smoothed_mfu) < 0.7 * max by (run) (quantile_over_time(0.5, ray_forge_smoothed_mfu[6h]))
          or (max by (run) (ray_forge_smoothed_mfu) < 0.15 and on (run) ray_forge_gpu_reserved_gb)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} is down to an MFU of {{ $value | humanizePercentage }}."

      - alert: ForgeRayMemoryNearFull
        # Memory in use, because the allocator's cache may fill a healthy card.
        expr: max by (run) (ray_forge_gpu_max_active_share) > 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} uses {{ $value | humanizePercentage }} of a GPU's memory."

      - alert: ForgeRayLossSpike
        # A spike may pass between two scrapes, so the hub keeps the time of the last.
        expr: min by (run) (ray_forge_seconds_since_spike) < 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.run }} had a loss spike. forge-ray status names the step."

      - alert: ForgeRaySnapshotsFailing
        # Snapshots pace themselves, at most minutes apart, and are taken only between steps.
        expr: |
          max by (run) (ray_forge_cluster_snapshot_age_sec) > 1200
          unless max by (run) (ray_forge_cluster_snapshot_age_sec) < 10 * max by (run) (ray_forge_smoothed_step_time)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The newest snapshot of {{ $labels.run }} is {{ $value | humanizeDuration }} old."

      - alert: ForgeRaySavesFailing
        # Two saves in a row are missing. Ten minutes allow for a slow write, and slow steps get ten steps' time.
        expr: |
          max by (run) (ray_forge_cluster_checkpoint_age_sec) > 2 * max by (run) (ray_forge_checkpoint_interval_sec) + 600
          unless max by (run) (ray_forge_cluster_checkpoint_age_sec) < 10 * max by (run) (ray_forge_smoothed_step_time)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The newest checkpoint of {{ $labels.run }} is {{ $value | humanizeDuration }} old."
