"""Private: analyses of weights alone."""
