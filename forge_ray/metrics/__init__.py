"""From step reports to the journal and the trackers."""
