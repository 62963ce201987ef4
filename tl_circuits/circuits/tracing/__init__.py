"""`trace`: the difference between two runs, divided exactly among nodes, edges and paths."""
