"""Hugging Face's files: finding, checking, loading and writing them."""
