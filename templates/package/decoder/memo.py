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
from .._support.stock_code import code_of, merged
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
    shape: Any = None  # of the last input in training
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
        modules, sdpa = [*layer.modules()], sys.modules[_SDPA_HOME]
        self.tapes = tapes
        known = [m for m in modules if type(m) in _STATELESS or "_description" in vars(m)]
        # By id, what this memo covers, and the `Stock` that it has passed: see `vouched`.
        self.passed = dict.fromkeys(map(id, [layer, getattr(sdpa, _SDPA_NAME), *known]))
        self.alive = [weakref.ref(child, slot.clear) for child in modules[1:]]
        skipped = [layer, *chain(*(module.modules() for module in known))]
        classes = {*map(type, skipped), *map(stock_class, skipped)}
        forwards = [code_of(cls, ("forward",)) for cls in classes]
        self.code = merged([*forwards, code_of(sdpa, (_SDPA_NAME,))])
        self.hooks = [vars(child)[name] for child in modules[1:] for name in _HOOKS]
        self.hooks += [getattr(torch_modules, f"_global{name}") for name in _HOOKS]
        tables = [*map(vars, modules), *_settings_tables(modules)]
        self.tables = [*{id(table): table for table in tables}.values()]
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


def _calls_no_child(module: nn.Module, skips: Any = ()) -> bool:
    """Whether the kernels stand in for every module inside. A tape would freeze any other."""
    for name, child in module._modules.items():
        if child is None:
            continue
        is_described = how_to_compute(child) is not None
        is_plain = type(child) in _STATELESS and is_stock(child, Stock(type(child)))
        if child._forward_hooks or not (is_described or is_plain or name in skips):
            return False
        if not _calls_no_child(child, child._description.stock.skips if is_described else ()):
            return False
    return all(type(buffer) in (Tensor, type(None)) for buffer in module._buffers.values())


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
