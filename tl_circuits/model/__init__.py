"""Private: the model as we read it, and loading and saving it. Only this imports TransformerLens."""
