"""A cluster in one process, with the real controller in it. `benchmarks/simulate.py --replay SEED` shows a run."""
