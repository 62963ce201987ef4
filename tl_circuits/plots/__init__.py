"""Private: figures. Only this imports plotly and circuitsvis."""
