"""Circuits: reading one that the user names, testing it, and finding a small one."""
