"""A user's own model class: storing its code, running it and counting its cost."""
