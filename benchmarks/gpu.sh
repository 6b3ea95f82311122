#!/usr/bin/env bash
# Every GPU check and figure, with no Ray. A part that fails does not keep the others from running.
cd "$(dirname "$0")/.." || exit
export PYTHONPATH=$PWD
status=0
run() {
  printf '\n$ python %s\n' "$*"
  python "$@" || status=1
}

nvidia-smi --query-gpu=name,memory.total,driver_version --format=csv || exit
run -m pytest -m gpu tests/engine/test_gpu.py tests/metrics/test_peaks.py tests/profiling
run benchmarks/throughput.py --only ours ours-fp8 ours-cudnn transformers-compiled transformers-eager
run benchmarks/throughput.py --rows 8 --only ours ours-fp8
run benchmarks/throughput.py --gpus 2 4 8 --only ours ours-gathered transformers-compiled
for part in stall regroup memory fp8; do
  run benchmarks/around_step.py "$part"
done
exit $status
