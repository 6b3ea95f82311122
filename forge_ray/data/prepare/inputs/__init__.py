"""From the user's arguments to files, and from files to records."""
