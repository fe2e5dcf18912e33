"""Functions on tensors: formulas, neighbours and similarity."""
