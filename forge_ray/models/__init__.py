"""The architectures, their args and their Hugging Face files."""
