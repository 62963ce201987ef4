"""Private: analyses of runs."""
