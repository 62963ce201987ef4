"""Private: running the model."""
