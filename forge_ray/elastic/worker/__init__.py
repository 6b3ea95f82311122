"""What runs on a worker: its process group, and the steps that save and restore its state."""
