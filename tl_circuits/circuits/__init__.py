"""Private: tracing, patching, ablating, and the search for circuits."""
