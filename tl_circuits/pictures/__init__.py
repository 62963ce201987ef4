"""Private: the only importer of plotly and circuitsvis. Draws what it is given."""
