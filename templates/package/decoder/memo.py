"""All that `is_stock` and a layer's code read, kept so that one comparison shows it is unchanged.

For a small model, testing each child at each call would take a fifth of the host's time.
"""

import sys
import weakref
from itertools import chain
from typing import Any, Optional

from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .._support.replay import Tapes
from .._support.stock import Stock, is_stock, stock_class
from .._support.stock_code import Code, code_of, merged
from .children import how_to_compute

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATELESS = (nn.Linear, nn.Dropout, nn.Identity)
_SDPA_HOME, _SDPA_NAME = "transformers.integrations.sdpa_attention", "sdpa_attention_forward"
SDPA = Stock(f"{_SDPA_HOME}.{_SDPA_NAME}")
_MOST_MODULES = 32  # in a layer with no tapes. More, as under a LoRA, take too long to compare
_RETRY = 16  # a layer that is hooked, or keeps changing, gets a new memo once in so many calls


class Slot:
    """Where a layer keeps its memo. A copy or a pickle of the layer gets None in its place."""

    memo: Optional["Memo"] = None
    misses = 0  # calls in a row that found no memo that holds
    shape: Any = None  # of the last input that wasn't one new token
    repeats = 0  # of that shape

    def current(self, layer: nn.Module) -> Optional["Memo"]:
        """None at the first call after a change."""
        if self.memo is not None and self.memo.holds(layer):
            self.misses = 0
            return self.memo
        self.memo, self.misses = None, self.misses + 1
        if self.misses <= 2 or self.misses % _RETRY == 0:
            can_replay = is_stock(layer, layer.stock, is_running=True) and _calls_no_child(layer)
            if can_replay or len([*layer.modules()]) <= _MOST_MODULES:
                memo = Memo(layer, self, Tapes() if can_replay else None)
                self.memo = None if any(memo.hooks) else memo
        return None

    def clear(self, _: Any) -> None:
        self.memo = None

    def __reduce__(self) -> tuple:
        return type(None), ()


class Memo:
    """It holds no child or weight, so one that is replaced is freed."""

    def __init__(self, layer: nn.Module, slot: Slot, tapes: Optional[Tapes]) -> None:
        self.tapes = tapes
        modules = [*layer.modules()]
        children = modules[1:]
        self.alive = [weakref.ref(child, slot.clear) for child in children]

        # By id, what this memo covers, and the `Stock` that it has passed: see `vouched`.
        known = [child for child in children if _is_known(child)]
        sdpa = getattr(sys.modules[_SDPA_HOME], _SDPA_NAME)
        self.passed = {id(thing): None for thing in (layer, sdpa, *known)}
        self.code = _code_behind(layer, known)

        # Hooks, which must stay empty, and attributes, which must stay as they are.
        self.hooks = [vars(child)[name] for child in children for name in _HOOKS]
        self.hooks += [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
        tables = [*map(vars, modules), *_settings_tables(modules)]
        self.tables = [*{id(table): table for table in tables}.values()]
        self.copies = [dict(table) for table in self.tables]

        # Where to find the children and the weights at each call.
        self.children = [module._modules.values() for module in modules if module._modules]
        owned = _weight_tables(layer)
        self.weight_tables = [table for table in owned for _ in table]
        self.weight_names = [name for table in owned for name in table]
        self.identities = self._identities(layer)

    def holds(self, layer: nn.Module) -> bool:
        try:
            is_unchanged = vars(layer) is self.tables[0] and self.tables == self.copies
        except (RuntimeError, ValueError):  # an attribute has become another tensor or array
            return False
        return (
            is_unchanged
            and not any(self.hooks)
            and self.code.is_current()
            and self._identities(layer) == self.identities
        )

    def _identities(self, layer: nn.Module) -> list[Any]:
        children = [*chain(*self.children)]
        weights = map(dict.get, self.weight_tables, self.weight_names)
        return [type(layer), *map(id, children), *map(type, children), *map(type, weights)]


def _is_known(module: nn.Module) -> bool:
    return type(module) in _STATELESS or "_description" in vars(module)


def _code_behind(layer: nn.Module, known: list[nn.Module]) -> Code:
    """All the stock functions that the kernels stand in for."""
    classes = {type(layer), stock_class(layer)}
    for module in chain(*(child.modules() for child in known)):
        classes |= {type(module), stock_class(module)}
    found = [code_of(cls, ("forward",)) for cls in classes]
    found.append(code_of(sys.modules[_SDPA_HOME], (_SDPA_NAME,)))
    return merged(found)


def _weight_tables(module: nn.Module) -> list[dict]:
    if _is_one_step(module):  # it reads its own weights, which may be sharded or quantised
        return []
    tables: list[dict] = [module._parameters, module._buffers]
    for child in module.children():
        tables += _weight_tables(child)
    return tables


def _calls_no_child(module: nn.Module, skips: Any = ()) -> bool:
    """Whether the kernels stand in for every module inside. A tape would freeze any other."""
    for name, child in module._modules.items():
        if child is None or _is_one_step(child):
            continue
        is_described = how_to_compute(child) is not None
        is_plain = type(child) in _STATELESS and is_stock(child, Stock(type(child)))
        if child._forward_hooks or not (is_described or is_plain or name in skips):
            return False
        if not _calls_no_child(child, child._description.stock.skips if is_described else ()):
            return False
    return all(type(buffer) in (Tensor, type(None)) for buffer in module._buffers.values())


def _is_one_step(child: nn.Module) -> bool:
    """Whether its forward is `called_at_each_replay`, as that of a block of experts is."""
    forward = type(child).forward
    return getattr(forward, "step", None) is forward and "forward" not in vars(child)


def _settings_tables(modules: list[nn.Module]) -> list[dict]:
    """The holders of the modules' settings, the layer's globals, and the attention functions."""
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    held = [*vars(functions).values(), *vars(type(functions)).values()]
    held.append(vars(sys.modules[stock_class(modules[0]).__module__]))
    for module in modules:
        paths = module._description.stock.settings if "_description" in vars(module) else ()
        for path in ["config.", *paths]:
            owner: Any = module
            for name in path.split(".")[:-1]:
                owner = getattr(owner, name, None)
                held.append(getattr(owner, "__dict__", owner))
    return [table for table in held if type(table) is dict]
