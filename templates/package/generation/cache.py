"""A cache at fixed addresses, which borrows the contents of a stock one and gives them back.

Lengths are counted on the device, so a replay advances them. A sliding layer is no ring: it has
room for its window and for the tokens to come.
"""

import copy
import functools
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor
from transformers import cache_utils as stock

from .._support.slot import Slot, mark_live_range
from .graph import Uncapturable

_ATTRIBUTES = {"layers", "layer_class_to_replicate", "offloading", "_is_user_defined"}
_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"}
_LAYERS |= {f"LinearAttentionAnd{kind}AttentionLayer" for kind in ("Full", "SlidingWindow")}


class Room(NamedTuple):
    """A fixed cache serves the steps that follow from `first` tokens to `end - 1` of them."""

    first: int
    end: int

    def start(self, layer: Any) -> int:
        """The first token that this layer's buffers hold."""
        return max(0, self.first + 1 - getattr(layer, "sliding_window", self.end))


def require_plain(cache: Any) -> None:
    for part in _parts(cache):
        if type(part) is not stock.DynamicCache or part.offloading or {*vars(part)} - _ATTRIBUTES:
            raise Uncapturable(f"its cache is no plain DynamicCache ({type(part).__name__})")
        for layer in part.layers:
            kind = type(layer).__name__
            if kind not in _LAYERS or type(layer) is not getattr(stock, kind):
                raise Uncapturable(f"its cache has a {kind}")
            if getattr(layer, "record_past", False):
                raise Uncapturable("its cache is recording past states")


def stop_recording(cache: Any) -> None:
    for layer in _parts(cache)[0].layers:
        if hasattr(layer, "record_past"):
            layer.record_past = False


def length_of(cache: Any) -> int:
    lengths = {layer.get_seq_length() for layer in _growing(cache).values()}
    if len(lengths) > 1:
        raise Uncapturable("its cache's layers differ in length")
    return lengths.pop() if lengths else int(cache.get_seq_length())


def outline(cache: Any) -> tuple:
    """All that decides how the fixed cache is laid out, apart from its `Room`."""
    layers = [layer for part in _parts(cache) for layer in part.layers]
    pairs = [(layer.keys, layer.values) for layer in _growing(cache).values()]
    return (
        [(type(layer), getattr(layer, "sliding_window", None)) for layer in layers],
        [(t.shape[:2], t.shape[3], t.dtype, t.device) for pair in pairs for t in pair],
        [(table[key].shape, table[key].dtype, table[key].device) for table, key in _states(cache)],
    )


def bytes_needed(cache: Any, room: Room) -> int:
    total = sum(table[key].nbytes for table, key in _states(cache))
    for layer in _growing(cache).values():
        a_token = (layer.keys.nbytes + layer.values.nbytes) // layer.keys.shape[2]
        total += a_token * (room.end - room.start(layer))
    return total


def _parts(cache: Any) -> list[Any]:
    """The part that grows comes first."""
    if type(cache) is stock.EncoderDecoderCache:
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def _growing(cache: Any) -> dict[int, Any]:
    layers = enumerate(_parts(cache)[0].layers)
    return {index: layer for index, layer in layers if getattr(layer, "keys", None) is not None}


def _states(cache: Any) -> list[tuple[dict, Any]]:
    """Where the tensors that keep their size are: recurrent states, and an encoder's keys."""
    own, *crossed = _parts(cache)
    places = []
    for layer in own.layers:
        if isinstance(layer, stock.LinearAttentionLayer):
            places.append((vars(layer), "cumulative_length_linear"))
            for table in (layer.conv_states, layer.recurrent_states):
                places += [(table, key) for key in table]
    for layer in (layer for part in crossed for layer in part.layers):
        places += [(vars(layer), "keys"), (vars(layer), "values")]
    return [(table, key) for table, key in places if table[key] is not None]


def _copy(targets: list[tuple[dict, Any]], sources: list[tuple[dict, Any]]) -> None:
    if targets:
        torch._foreach_copy_(*([table[key] for table, key in s] for s in (targets, sources)))


def _shell(thing: Any) -> Any:
    """A copy of a cache, with its own parts, layers and tables, and the same tensors."""
    shell = copy.copy(thing)
    for name, value in vars(thing).items():
        if name == "layers":
            shell.layers = [*map(_shell, value)]
        elif isinstance(value, (stock.Cache, dict)):
            setattr(shell, name, dict(value) if isinstance(value, dict) else _shell(value))
    return shell


class _Fixed:
    """Goes before a stock layer's class. Its `keys` and `values` are those of its `slot`."""

    is_compileable = True  # or Transformers would leave out the mask, which hides the spare room
    slot: Slot
    start: int
    length: Tensor  # (): the tokens before this step
    is_updated: bool  # in this step

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        slot, self.is_updated = self.slot, True
        if keys is not slot.keys:  # or else the rotary kernel has written them
            slot.keys.index_copy_(2, slot.newest, keys.to(slot.keys.dtype))
            slot.values.index_copy_(2, slot.newest, values.to(slot.values.dtype))
        return slot.keys, slot.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.slot.keys.shape[2], self.start

    def get_seq_length(self) -> Tensor:
        return self.length + 1 if self.is_updated else self.length


@functools.cache
def _fixed_class(layer: type) -> Any:
    return type(f"Fixed{layer.__name__}", (_Fixed, layer), {"_layer_type": None})


class _Lent(stock.DynamicCache):
    """The class of a stock cache while its contents are away. Any use of them brings them back."""

    is_compileable = False

    def __len__(self) -> int:
        return len(self.borrower.own.layers)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.borrower.length

    def __getattr__(self, name: str) -> Any:
        if name != "layers":
            raise AttributeError(name)
        self.borrower.give_back()
        return self.layers

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.borrower.give_back()
        return self.__reduce_ex__(protocol)


class FixedCache:
    """`cache` is what the model gets. One that `is_kept` owns its tensors, and serves many calls.

    Any other takes the stock cache's place one layer at a time, so memory never holds both.
    """

    def __init__(self, like: Any, room: Room, device: torch.device, *, is_kept: bool) -> None:
        self.cache, self.room, self.is_kept = _shell(like), room, is_kept
        self.own = _parts(self.cache)[0]
        for index, layer in _growing(self.cache).items():
            self.own.layers[index] = object.__new__(_fixed_class(layer.__class__))
            vars(self.own.layers[index]).update(vars(layer))
        self.layers = _growing(self.cache)
        self.own.slots = {}
        self.lender: Optional[Any] = None
        self.length = 0
        # The length, and then the new token's index in the buffers that begin at each start.
        self.starts = sorted({0, *map(room.start, self.layers.values())})
        self.counts = torch.zeros(len(self.starts), dtype=torch.long, device=device)
        for layer in self.layers.values():
            layer.keys = layer.values = None
            layer.start, layer.length = room.start(layer), self.counts[0]
        for table, key in _states(self.cache) if is_kept else ():
            table[key] = torch.empty_like(table[key])

    def borrow(self, cache: Any, length: int) -> None:
        if self.is_kept:
            _copy(_states(self.cache), _states(cache))
        if self.own.slots:  # a NaN from an earlier call would survive a weight of zero
            torch._foreach_zero_([t for slot in self.own.slots.values() for t in slot[:2]])
        for count, start in zip(self.counts, self.starts):
            count.fill_(length - start)
        self.lender, self.length = _parts(cache)[0], length
        self.lent_layers = vars(self.lender).pop("layers")
        self.lender.__class__, self.lender.borrower = _Lent, self
        for index, layer in self.layers.items():
            given = self.lent_layers[index]
            slot = self.own.slots.get(index) or self._allocate(index, given)
            end = length - layer.start
            held = min(end, given.keys.shape[2])
            for buffer, tensor in zip(slot, (given.keys, given.values)):
                buffer[:, :, end - held : end] = tensor[:, :, tensor.shape[2] - held :]
            given.keys = given.values = None

    def _allocate(self, index: int, given: Any) -> Slot:
        layer = self.layers[index]
        tokens, at = self.room.end - layer.start, self.starts.index(layer.start)
        with torch.inference_mode(False):  # a later call may be in another mode
            layer.keys, layer.values = (
                t.new_zeros((*t.shape[:2], tokens, t.shape[3])) for t in (given.keys, given.values)
            )
        slot = Slot(layer.keys, layer.values, self.counts[at : at + 1])
        mark_live_range(slot, getattr(layer, "sliding_window", tokens))
        layer.slot = self.own.slots[index] = slot
        return slot

    def begin_step(self) -> None:
        for layer in self.layers.values():
            layer.is_updated = False

    def end_step(self) -> None:
        self.counts += 1

    def give_back(self) -> None:
        """The stock cache becomes what it would have been without us. This may be repeated."""
        if self.lender is None:
            return
        for index, layer in self.layers.items():
            given = self.lent_layers[index]
            if given.keys is None:
                end = self.length - layer.start
                first = max(0, end + 1 - getattr(layer, "sliding_window", end + 1))
                given.keys, given.values = (t[:, :, first:end].clone() for t in layer.slot[:2])
                if hasattr(given, "sliding_window"):
                    given.cumulative_length = self.length
            if not self.is_kept:
                layer.keys = layer.values = layer.slot = self.own.slots[index] = None
        self.lender.__class__, self.lender.layers = stock.DynamicCache, self.lent_layers
        del self.lender.borrower
        if self.is_kept:
            _copy(_states(self.lender), _states(self.own))
        self.lender, self.lent_layers = None, []
