"""Private: the only importer of TransformerLens, and the home of every difference between its versions."""
