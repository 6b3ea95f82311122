"""The metrics hub as a Ray actor, and what reaches it."""
