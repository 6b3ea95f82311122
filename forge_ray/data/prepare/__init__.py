"""From files of text to a shuffled dataset: read, encode, spill, shuffle, and the manifest last."""
