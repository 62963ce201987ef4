"""Private: exact expansions of one run, or of the difference between two."""
