"""The architectures, their sizes and their Hugging Face files."""
