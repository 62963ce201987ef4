"""Everything that a page says about one prediction: the run, its edges, and the weights of its heads."""
