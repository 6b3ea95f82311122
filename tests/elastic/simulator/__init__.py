"""A cluster in one process around the real controller. `benchmarks/simulate.py --replay SEED` shows a run."""
