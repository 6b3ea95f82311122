- op: replace
  path: /spec/entrypoint
  value: python jobs/llama_8b.py run.storage=/shared/runs
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/replicas, value: 1}
- {op: replace, path: /spec/rayClusterSpec/workerGroupSpecs/0/minReplicas, value: 1}
# One node is enough to go on, and is then a lone replica, which takes snapshots.
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/rayStartParams/object-store-memory
  value: "231928233984"  # 216 GiB; docs/kubernetes.md has the arithmetic
# A pod is a node to Ray. With all 8 GPUs in one, the state is sharded over NVLink.
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
    limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: 8}
