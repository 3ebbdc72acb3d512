"""A layer's place in the cache of a captured step, as its kernels see it."""

from typing import Any, NamedTuple, Optional

from torch import Tensor


class Slot(NamedTuple):
    """The buffers never move or grow, so the new token's index is a value on the device."""

    keys: Tensor  # (batch, heads, room, size)
    values: Tensor
    newest: Tensor  # (1,): the new token's index along `room`


def slot_in(cache: Any, layer: int) -> Optional[Slot]:
    """None for any cache of Transformers' own."""
    return cache.slots.get(layer) if hasattr(cache, "slots") else None


def mark_live_range(slot: Slot, window: int) -> None:
    """Tell attention, which gets the keys but not the cache, that it needn't read them all."""
    vars(slot.keys)["live_range"] = slot.newest, window


def live_range(keys: Tensor) -> tuple[Optional[Tensor], int]:
    """The index of the last key that counts, or None for the last there is; and how many count."""
    return getattr(keys, "live_range", (None, keys.shape[2]))
