apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: train
spec:
  # Without data.path this is the recipe's short trial. Overlays set their own.
  # Two workers or more are replicas of each other, so no pod needs memory for snapshots.
  entrypoint: python jobs/llama_1b.py run.storage=/shared/runs cluster.min_workers=2
  # Each retry gets a new cluster, and resumes from run.storage. Lost workers use up none.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    # This Ray does not start without a token. Prometheus needs it too, and the Secret that the
    # operator would make has a new name at each retry, so you make this one once.
    authOptions: {mode: token, secretName: ray-token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      # A spot GPU that is given back may not come again, so keep it across a restart of the job.
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams:
        num-cpus: "0"  # keeps training off the head
        object-store-memory: "536870912"  # 0.5 GiB: snapshots never come here
      template:
        metadata:
          labels: {forge-ray/role: head}
          annotations: &stay
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          restartPolicy: Never
          # Deleting the job evicts all pods at once, and the head must outlast the workers' last save.
          terminationGracePeriodSeconds: &grace 120
          enableServiceLinks: false
          affinity: &not-spot
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                      - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
                      - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                      - {key: cloud.google.com/gke-preemptible, operator: NotIn, values: ["true"]}
                      - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
          securityContext: &non-root
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            # Otherwise every new pod waits while each file on the shared volume changes owner.
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: forge-ray
              env:
                # Ray cannot tell a job about GPUs whose pods are not up at the moment.
                - {name: FORGE_RAY_GPU_WORKERS, value: "1"}
                # Ray turns SIGTERM into a drain of this length. Keep it just under the grace period.
                - &drain {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                # Deleting the RayJob stops the job first, and Ray's default would kill it 3 s later, unsaved.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "110"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
              envFrom:
                - &storage-credentials
                  secretRef: {name: storage-credentials, optional: true}
                - secretRef: {name: tracker-credentials, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - &metrics {name: metrics, containerPort: 8080}
              # Ray's own services, the driver, Ray Train's controller, the metrics hub and the trackers.
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {memory: 8Gi}
              securityContext: *unprivileged
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: shared}

    workerGroupSpecs:
      - groupName: workers
        # The job starts once these are up. The run then asks for the rest, up to cluster.max_workers.
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          object-store-memory: "2147483648"  # 2 GiB; docs/kubernetes.md has the arithmetic
        template:
          metadata:
            labels: {forge-ray/role: worker}
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: *grace
            automountServiceAccountToken: false
            enableServiceLinks: false
            affinity:
              nodeAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  nodeSelectorTerms:  # any one of them
                    - matchExpressions: [{key: karpenter.sh/capacity-type, operator: In, values: [spot]}]
                    - matchExpressions: [{key: eks.amazonaws.com/capacityType, operator: In, values: [SPOT]}]
                    - matchExpressions: [{key: cloud.google.com/gke-spot, operator: In, values: ["true"]}]
                    - matchExpressions: [{key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}]
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              - {key: cloud.google.com/gke-spot, operator: Exists, effect: NoSchedule}
              - {key: kubernetes.azure.com/scalesetpriority, operator: Exists, effect: NoSchedule}
            securityContext: *non-root
            containers:
              - name: ray
                image: forge-ray
                env:
                  - *drain
                envFrom:
                  - *storage-credentials
                ports:
                  - *metrics
                # The operator sizes /dev/shm, where the object store lives, to the memory limit.
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: 1}
                securityContext: *unprivileged
                volumeMounts: *mounts
            volumes: *volumes

  # The operator's default submitter could land on a spot node, and is not `restricted`.
  submitterPodTemplate:
    metadata:
      labels: {forge-ray/role: submitter}
      annotations: *stay
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      affinity: *not-spot
      securityContext: *non-root
      containers:
        - name: ray-job-submitter
          image: forge-ray
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext: *unprivileged
