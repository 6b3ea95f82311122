#!/usr/bin/env bash
# Usage: benchmarks/gpu.sh [PART...]
#
# Every check and figure that needs a real GPU. Each part is stopped after its minutes, 40 in all, and one that
# fails does not keep the others from running. The peers need `pip install transformers torchtitan==0.2.2`.
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
declare -A minutes=([tests]=8 [speed]=7 [fp8]=8 [state]=5 [job]=6 [scaling]=6)

tests() {
  python -m pytest --numprocesses 4 -m gpu tests/train/test_gpu.py tests/metrics/test_peaks.py tests/profiling
}
speed() {
  python -m benchmarks.throughput --profile --only ours ours-masked
  python -m benchmarks.throughput --only torchtitan transformers-compiled
}
fp8() {
  python -m benchmarks.throughput --only ours-fp8 torchtitan-fp8
  python -m benchmarks.around_step fp8 train.steps=150
}
state() {
  python -m benchmarks.around_step stall memory
  python -m benchmarks.around_step regroup train.global_batch=4 train.micro_batch=2
}
job() {
  python -m benchmarks.gpu_job main
  python -m benchmarks.gpu_job fault
}
scaling() {
  python -m benchmarks.throughput --gpus 2 8 --only ours ours-gathered torchtitan
}

nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv || exit
[ $# -gt 0 ] || set -- tests speed fp8 state job scaling
status=0
for part; do
  limit=${minutes[$part]:?is not one of: ${!minutes[*]}}
  export -f "${part?}"
  timeout "${limit}m" bash -Exc "trap 'failed=1' ERR; $part; exit \${failed:-0}" || status=1
done
exit $status
