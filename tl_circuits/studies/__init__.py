"""Private: analyses that need both weights and runs."""
