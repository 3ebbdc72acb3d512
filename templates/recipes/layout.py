"""Building blocks for the Layouts in `layers.py`."""

from torch import nn


def merged_linear(*parts: nn.Linear, bias: bool) -> nn.Linear:
    """One layer whose outputs are those of `parts`, side by side. The checkpoint fills it."""
    if any((part.bias is not None) != bias for part in parts):
        had = "had" if bias else "had no"
        raise ValueError(f"This kernel was written for a model whose projections {had} biases.")
    weight = parts[0].weight
    outputs = sum(part.out_features for part in parts)
    return nn.Linear(parts[0].in_features, outputs, bias, weight.device, weight.dtype)
