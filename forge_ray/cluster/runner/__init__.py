"""The driver's side of a run: what connects the elastic controller to Ray."""
