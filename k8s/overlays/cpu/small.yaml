# Long enough to look at the dashboards and to evict a worker.
- op: replace
  path: /spec/entrypoint
  value: python jobs/tiny.py run.storage=/shared/runs train.steps=20000 cluster.max_workers=2 checkpoint.every_steps=50
- op: replace
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/resources
  value:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 5Gi}
- op: replace
  path: /spec/rayClusterSpec/headGroupSpec/template/spec/containers/0/env/0
  value: {name: FORGE_RAY_GPU_WORKERS, value: "0"}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/maxReplicas, value: 2}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/rayStartParams, value: {num-cpus: "1", object-store-memory: "268435456"}}
- {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/affinity}
- {op: remove, path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/tolerations}
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {memory: 3Gi}
