from typing import Any

from . import layers
from ._support.adoption import adopt
from ._support.loading import clean_up_after_loads

__all__ = ["kernelize", "layers"]

# What each class in layers.py replaces, as in the card's `KernelConfig`.
KERNELS = {}

clean_up_after_loads(layers)


def kernelize(model: Any) -> Any:
    """Give these kernels to a model that is loaded already, in place. Returns it."""
    return adopt(model, layers, KERNELS)
