"""The hub's work: from the ranks' reports to one record of each step."""
