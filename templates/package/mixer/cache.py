"""A mixer's states in the model's cache."""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._support.stock import has_own_code
from .span import Parts

# The kernels do what these methods would, in place.
_OF_A_LAYER = ("update_conv_state", "update_recurrent_state", "increase_count")
_OF_A_CACHE = (*_OF_A_LAYER, "get_conv_state", "get_recurrent_state")


class States(NamedTuple):
    """All are None until the layer has seen a token."""

    window: Optional[Tensor] = None  # (batch, channels, taps): the convolution's last inputs
    recurrent: Optional[Tensor] = None
    length: Optional[Tensor] = None  # (): how many tokens the layer has seen, with its first state


_EMPTY = States()


def states_in(cache: Any, layer: int, index: int = 0) -> Optional[States]:
    """None if only the stock code can keep this cache, as while it records for a rollback."""
    if cache is None:
        return _EMPTY
    if not _has_stock(cache, _OF_A_CACHE) or not _has_stock(cache.layers[layer], _OF_A_LAYER):
        return None
    if cache.is_recording_past(layer):
        return None
    window = cache.get_conv_state(layer, state_idx=index)
    if window is None:
        return _EMPTY
    length = None if index else cache.layers[layer].cumulative_length_linear
    return States(window, cache.get_recurrent_state(layer, state_idx=index), length)


def remember(
    cache: Any, layer: int, projected: Tensor, parts: Parts, taps: int, index: int = 0
) -> None:
    """Move the window past these tokens. The cache would copy them all, so it gets the last few."""
    last = torch.cat(parts.input_of(projected[:, -taps:]), -1)
    cache.update_conv_state(last.mT, layer, state_idx=index, conv_kernel_size=taps)
    if not index and projected.shape[1] > taps:
        cache.layers[layer].cumulative_length_linear.add_(projected.shape[1] - taps)


def _has_stock(owner: Any, methods: tuple[str, ...]) -> bool:
    has_all = all(hasattr(type(owner), name) for name in methods)
    return has_all and has_own_code(type(owner), methods, owner.__dict__)
