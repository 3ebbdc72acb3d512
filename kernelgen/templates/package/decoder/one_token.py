"""A layer's work for one new token, replayed for as long as its modules stay as they were.

The host limits `generate`, and most of its time would go to the Python code between the launches.
The cache's update and attention change with every token, so they are called each time.
"""

import functools
import sys
import weakref
from itertools import chain
from typing import Any, Optional

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .._support.replay import Tapes
from .._support.runtime import has_hooks, is_transforming, is_wrapped, recording, use_kernel

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")  # no other kind runs without gradients
_STATELESS = (nn.Linear, nn.Dropout, nn.Identity)
_PLAIN = (nn.Parameter, Tensor, type(None))
_CACHES = "transformers.cache_utils"


def run_layer(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    """The Layout's forward."""
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        kinds, tensors, unseen = _sorted(*args, *kwargs.values())
        memo = _memo_of(layer, tensors[0]) if tensors else None
        if memo is not None:
            tensors += map(dict.get, memo.weight_tables, memo.weight_names)
            call = functools.partial(_watching_caches, layer, args, kwargs)
            return memo.tapes.run(call, (*kinds, *kwargs), tensors, unseen)
    return type(layer).forward(layer, *args, **kwargs)


def _sorted(x: Any = None, *others: Any) -> tuple[list, list, list]:
    """The arguments' kinds, then those whose shapes stay, and those that grow or move on.

    All are empty unless `x` holds one token of each sequence, and the others are of known kinds.
    """
    if type(x) is not Tensor or x.ndim != 3 or x.shape[1] != 1:
        return [], [], []
    if is_transforming() or torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu"):
        return [], [], []
    kinds, tensors, unseen = [], [x], []
    for value in others:
        kind: Any = type(value)
        if value is None or kind is bool:
            kind = value
        elif kind is Tensor or kind.__module__ == _CACHES:
            unseen.append(value)
        elif kind is tuple and [*map(type, value)] == [Tensor, Tensor]:  # cos and sin
            tensors += value
        else:
            return [], [], []
        kinds.append(kind)
    return kinds, tensors, unseen


def _watching_caches(layer: nn.Module, args: tuple, kwargs: dict[str, Any]) -> Any:
    def watched(value: Any) -> Any:
        is_cache = recording.recorder is not None and type(value).__module__ == _CACHES
        return recording.recorder.stand_in(value, "update") if is_cache else value

    named = {name: watched(value) for name, value in kwargs.items()}
    return type(layer).forward(layer, *map(watched, args), **named)


def _memo_of(layer: nn.Module, x: Tensor) -> Optional["_Memo"]:
    """None at the first token after a change: a layer that keeps changing isn't recorded."""
    slot = vars(layer).get("_one_token")
    if slot is None:
        slot = vars(layer)["_one_token"] = _Slot()
    memo = slot.memo
    if memo is not None and memo.holds(layer):
        return memo
    slot.memo = _Memo(layer, slot) if use_kernel(x) and _is_known(layer) else None
    return None


def _is_known(module: nn.Module) -> bool:
    """Whether all the modules inside run code that the layer knows."""
    children = [child for child in module._modules.values() if child is not None]
    for child in children:
        state, kind = vars(child), type(child)
        is_described = "_description" in state and state["_description"].kind is kind
        if not (is_described or kind in _STATELESS) or has_hooks(child) or is_wrapped(child):
            return False
    weights = (*module._parameters.values(), *module._buffers.values())
    return all(type(weight) in _PLAIN for weight in weights) and all(map(_is_known, children))


class _Slot:
    """Where a layer keeps its memo. A copy or a pickle of the layer gets None in its place."""

    memo: Optional["_Memo"] = None

    def clear(self, _: Any) -> None:
        self.memo = None

    def __reduce__(self) -> tuple:
        return type(None), ()


class _Memo:
    """A layer's tapes, and all that they depend on apart from the tensors' shapes.

    It holds no child or weight, so one that is replaced is freed.
    """

    def __init__(self, layer: nn.Module, slot: _Slot) -> None:
        modules = [*layer.modules()]
        self.tapes = Tapes()
        self.alive = [weakref.ref(child, slot.clear) for child in modules[1:]]
        self.hooks = [vars(child)[name] for child in modules[1:] for name in _HOOKS]
        self.hooks += [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
        self.tables = [*map(vars, modules), *_settings_tables(modules)]
        self.copies = [dict(table) for table in self.tables]
        self.children = [module._modules.values() for module in modules if module._modules]
        owned = [table for module in modules for table in (module._parameters, module._buffers)]
        self.weight_tables = [table for table in owned for _ in table]
        self.weight_names = [name for table in owned for name in table]
        self.identities = self._identities(layer)

    def holds(self, layer: nn.Module) -> bool:
        try:
            is_unchanged = vars(layer) is self.tables[0] and self.tables == self.copies
        except (RuntimeError, ValueError):  # an attribute has become another tensor or array
            return False
        return is_unchanged and not any(self.hooks) and self._identities(layer) == self.identities

    def _identities(self, layer: Any) -> list[Any]:
        children = [*chain(*self.children)]
        weights = map(dict.get, self.weight_tables, self.weight_names)
        return [type(layer).forward, *map(id, children), *map(type, children), *map(type, weights)]


def _settings_tables(modules: list[nn.Module]) -> list[dict]:
    """The attributes of the modules' configs, and Transformers' attention functions."""
    configs = {id(m.config): vars(m.config) for m in modules if "config" in vars(m)}
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    held = [*vars(functions).values(), *vars(type(functions)).values()]
    return [*configs.values(), *(table for table in held if type(table) is dict)]
