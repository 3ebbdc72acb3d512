"""Leaving nothing behind after `from_pretrained` with a `KernelConfig`.

Transformers registers a package's Layouts and rules for the whole process, so every later model
would get them. It also rewrites the `KernelConfig`, so that a second load fails. It has no hook for
either. So, for the length of one load, we stand in for three functions that it calls in turn.
"""

import copy
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, Callable, Optional

from .arrival import expect_arrival
from .own_code import is_for_own_code, is_written_for, take_over
from .recorders import hook_outputs
from .stock_code import PACKAGE

_REGISTERING = "register_kernel_replacements_and_fusions"
_STEPS = ("apply_patches", "patch_output_recorders", "get_model_conversion_mapping")


def clean_up_after_loads(layers: ModuleType) -> None:
    layers.__class__ = _Layers


class _Layers(ModuleType):
    """Transformers asks `layers.py` for a kernel's Layout just before it registers anything."""

    def __getattribute__(self, name: str) -> Any:
        if name.endswith("Layout") and sys._getframe(1).f_code.co_name == _REGISTERING:
            _Load.begin(self, sys._getframe(1))
        return super().__getattribute__(name)


class _Load:
    """If several packages are in one mapping, each one's stand-ins call those of the last."""

    current: Optional["_Load"] = None

    @classmethod
    def begin(cls, layers: ModuleType, registering: FrameType) -> None:
        from transformers import conversion_mapping, modeling_utils, monkey_patching

        earlier = _load_behind(modeling_utils)
        if earlier is not None and earlier.has_failed():
            earlier.finish()
        if cls.current is None and all(hasattr(modeling_utils, name) for name in _STEPS):
            homes = modeling_utils, monkey_patching, conversion_mapping
            cls.current = cls(layers, registering, *homes)

    def __init__(self, layers: ModuleType, registering: FrameType, *homes: Any) -> None:
        self.caller, self.config = registering.f_back, registering.f_locals["kernel_config"]
        self.layers, self.mapping = layers, self.config.kernel_mapping
        self.modeling, self.patching, self.conversions = homes
        self.patches = self.patching.get_patch_mapping()
        self.taken: dict[str, type] = {}
        self.withheld: dict[str, type] = {}  # Layouts that Transformers mustn't build
        self.fits = is_written_for(registering.f_locals["cls"])
        self.conversions.get_checkpoint_conversion_mapping("legacy")  # which fills the table
        self.rules = dict(self.conversions._checkpoint_conversion_mapping_cache)
        self.by_user = set(self.conversions.USER_REGISTERED_MAPPINGS)
        self.stock = {name: getattr(self.modeling, name) for name in _STEPS}
        self.inner = _load_behind(self.modeling)
        vars(self.modeling).update({name: getattr(self, name) for name in _STEPS})

    def has_failed(self) -> bool:
        """Whether its `from_pretrained` has raised, at a step that we don't see."""
        frame: Optional[FrameType] = sys._getframe()
        while frame is not None and frame is not self.caller:
            frame = frame.f_back
        return frame is None

    def _is_loading(self, model: Any) -> bool:
        """A model's `__init__` may load another."""
        return self.caller is not None and self.caller.f_locals.get("model") is model

    @contextmanager
    def apply_patches(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Around the building of any model."""
        if self.has_failed():
            self.finish()
        else:
            self._withhold()
        try:
            with self.stock["apply_patches"](*args, **kwargs):
                yield
        except BaseException:
            if _load_behind(self.modeling) is self:
                self.finish()
            raise

    def _withhold(self) -> None:
        """Those for a model's own code wait until it is built. Other code gets none at all."""
        self.withheld |= self._take_patches(lambda cls: is_for_own_code(cls) or not self.fits)
        if not self.fits:
            self._take_rules()

    def patch_output_recorders(self, model: Any) -> None:
        """A model is built. This would write our classes into tables that its class shares."""
        ours = self._take_patches()
        if self._is_loading(model):
            hook_outputs(model, {k: c for k, c in self.taken.items() if k not in self.withheld})
            if self.fits and self.withheld:
                take_over(model, self.withheld)
        self.stock["patch_output_recorders"](model)
        if not self._is_loading(model):  # a tower: the rest of the model still needs our Layouts
            self.patching.register_patch_mapping(ours)

    def get_model_conversion_mapping(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        """The last use of the registered rules. The model keeps those that it needs to save."""
        if not self._is_loading(model):
            return self.stock["get_model_conversion_mapping"](model, *args, **kwargs)
        if model.kernel_config is None:
            model.kernel_config = copy.copy(self.config)  # as Transformers has rewritten it
        expect_arrival(model, self.layers, self.fits)
        try:
            return self.stock["get_model_conversion_mapping"](model, *args, **kwargs)
        finally:
            if _load_behind(self.modeling) is self:  # or else that one finishes us, after itself
                self.finish()

    def finish(self) -> None:
        if _Load.current is self:
            _Load.current, self.caller = None, None
            self.config.kernel_mapping = self.mapping
            self._take_patches()
            displaced = {key: cls for key, cls in self.patches.items() if key in self.taken}
            self.patching.register_patch_mapping(displaced, overwrite=True)
            self._take_rules()
            vars(self.modeling).update(self.stock)
            if self.inner is not None:
                self.inner.finish()

    def _take_patches(self, wanted: Callable[[type], bool] = lambda _: True) -> dict[str, type]:
        patches = self.patching.get_patch_mapping()
        ours = {key: cls for key, cls in patches.items() if _is_ours(cls) and wanted(cls)}
        self.patching.unregister_patch_mapping([*ours])
        self.taken.update(ours)
        return ours

    def _take_rules(self) -> None:
        classes = vars(self.layers).values()
        ours = [_ends(rule) for cls in classes for rule in _rules_of(cls)]
        table = self.conversions._checkpoint_conversion_mapping_cache
        for key in [key for key in table if table[key] is not self.rules.get(key)]:
            before = [*map(_ends, self.rules.get(key, ()))]
            table[key] = [r for r in table[key] if _ends(r) in before or _ends(r) not in ours]
            if all(_ends(rule) in before for rule in table[key]):  # nobody else has added one
                del table[key]
                table.update({key: self.rules[key]} if key in self.rules else {})
                self.conversions.USER_REGISTERED_MAPPINGS -= {key} - self.by_user


def _load_behind(modeling: ModuleType) -> Any:
    """The last package's `_Load`, if any is standing in."""
    owner = getattr(getattr(modeling, _STEPS[0], None), "__self__", None)
    return owner if hasattr(owner, "has_failed") else None


def _is_ours(cls: Any) -> bool:
    """A Layout, or the class that Transformers has made for the parent of a fusion."""
    init = vars(cls).get("__init__")
    cells = inspect.getclosurevars(init).nonlocals if inspect.isfunction(init) else {}
    return cells.get("kernel_cls", cls).__module__.startswith(f"{PACKAGE}.")


def _rules_of(cls: Any) -> Any:
    return getattr(cls, "conversion_mapping", ()) if isinstance(cls, type) else ()


def _ends(rule: Any) -> tuple:
    return rule.source_patterns, rule.target_patterns
