"""Private: a model's parts, as weights that we can do algebra on."""
