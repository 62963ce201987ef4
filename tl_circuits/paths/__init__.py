"""Private: exact expansions of one run."""
