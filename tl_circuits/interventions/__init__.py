"""Private: the patch engine, and the ablations and sweeps that use it."""
