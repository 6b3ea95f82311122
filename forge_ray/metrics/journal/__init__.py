"""What is stored of a run's steps and events."""
