"""Private: tensors, labels and algebra that know nothing of TransformerLens."""
