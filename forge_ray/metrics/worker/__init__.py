"""A rank's side: what it measures and sends."""
