"""From text to token shards, and from a step to its samples."""
