"""Training that survives faults and resizes. Knows nothing of Ray or of language models."""
