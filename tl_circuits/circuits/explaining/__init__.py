"""Everything that a page says about one prediction: its trace, the experiments that test it, and its nodes' weights."""
