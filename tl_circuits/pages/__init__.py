"""Private: results as pages."""
