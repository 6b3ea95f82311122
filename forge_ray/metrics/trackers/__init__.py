"""MLflow, W&B, TensorBoard and users' own trackers, each following the journal."""
