"""Private: the paper's studies."""
