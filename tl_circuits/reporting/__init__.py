"""Private: results into one HTML page."""
