"""`kernelize`: giving the kernels to a model that is loaded already.

A module becomes its Layout by a change of class, so it keeps its parameters and its hooks. The
Layout's `prepare` then does what it does when the Layout is built.
"""

import copy
import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from .holders import announce, is_model, nearest_model, stop_listening
from .layout_base import LayoutBase
from .own_code import extended, is_for_own_code, is_written_for, takes
from .switch import Switch, add_switch, everywhere, layer_names

# All that a Layout's `__init__` may name, if a module is to do without it.
_BUILDING = {"super", "__init__", "prepare", "require_values", "locals"}
_MIXER = "causal_conv1d_forward"  # a module with a function of this name is a mixer
_USE_THE_SNIPPET = "Load the model with the KernelConfig on the package's card."


def adopt(holder: Any, layers: ModuleType, mapping: Mapping[Any, str]) -> Any:
    """`holder` is a model, or has some inside. `mapping` has the keys of a `KernelConfig`."""
    for key, name in mapping.items():
        layout = getattr(layers, f"{name}Layout", None)
        if not isinstance(key, str) or getattr(layout, "conversion_mapping", None):
            raise ValueError(f"{name} moves weights, so it needs a new model. {_USE_THE_SNIPPET}")
        if _extends(layout) and not _needs_no_init(layout):
            raise ValueError(f"{name}Layout does more than `prepare`. {_USE_THE_SNIPPET}")
    models = [*_outermost_models(holder if isinstance(holder, nn.Module) else holder.model)]
    if not all(is_written_for(type(model)) for model in models):
        return holder
    plans = {m: _plan(m, layers, mapping) for m in models if not _has_these_kernels(m)}
    if len(plans) == len(models) and not any(layouts or named for layouts, named in plans.values()):
        kind, keys = type(holder).__name__, ", ".join(mapping)
        raise ValueError(f"{kind} has nothing that these kernels replace ({keys}).")
    with _undone_on_failure(models):
        for model in models:
            if model in plans and any(plans[model]):
                _convert(model, *plans[model])
            if _has_these_kernels(model) and not model.use_kernels:
                model.set_use_kernels(True)
    return holder


def _outermost_models(module: nn.Module) -> Iterator[Any]:
    if is_model(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_models(child)


def _has_these_kernels(model: Any) -> bool:
    return Switch.kernel_layer_name in vars(model).get("_kernel_funcs", ())


def _extends(layout: Any) -> bool:
    return layout is not None and layout.__base__ is not LayoutBase


def _needs_no_init(layout: Any) -> bool:
    return "__init__" not in vars(layout) or {*layout.__init__.__code__.co_names} <= _BUILDING


def _plan(model: Any, layers: ModuleType, mapping: Mapping[str, str]) -> tuple[dict, dict]:
    """The kernel and the Layout for each module that changes class, and those for layer names."""
    layouts: dict[Any, tuple] = {}
    named, names = {}, layer_names(model)
    for key, name in mapping.items():
        kernel, layout = getattr(layers, name), vars(layers).get(f"{name}Layout")
        if layout is None and key in names:
            named[key] = kernel
            continue
        for module in [*model.modules()][1:]:
            if _replaces(key, layout, type(module)) and not _has_a_forward_of_its_own(module):
                own = layout if _extends(layout) else _layout_for(module.__class__, kernel)
                own = extended(own, module.__class__) if is_for_own_code(own) else own
                layouts.setdefault(module, (kernel, own))
    return layouts, named


def _replaces(key: str, layout: Any, kind: type) -> bool:
    if is_for_own_code(layout):
        return takes(key, kind)
    if _extends(layout):
        return kind is layout.__base__
    return key == kind.__name__ if layout is None else bool(re.search(key, kind.__name__))


def _has_a_forward_of_its_own(module: Any) -> bool:
    """Apart from Accelerate's and the loader's, which the loader deals with."""
    state = vars(module)
    return "forward" in state and not {"_hf_hook", "_kernel_repo"} & {*state}


@functools.cache
def _layout_for(stock: Any, kernel: Any) -> type:
    """For a kernel that reads the stock module's own attributes."""
    return type(stock.__name__, (stock, LayoutBase), {"forward": kernel.forward})


def _convert(model: Any, layouts: dict[Any, tuple], named: dict[str, type]) -> None:
    from transformers import KernelConfig

    # Kernels that the model has stay, where ours don't do their work. No others are fetched.
    config = copy.copy(model.kernel_config) or KernelConfig()
    config.kernel_mapping = dict(config.kernel_mapping)
    config.inherit_mapping &= model.use_kernels
    mode, classes = model.kernels_mode, {module: type(module) for module in model.modules()}
    model.reset_kernels()  # a Layout looks at its children as they were built
    for module in reversed(classes):  # children first, as in building
        if module in layouts:
            kernel, layout = layouts[module]
            named[kernel.__name__] = kernel
            if getattr(layout, "adds_loss", False):
                layout.prepare(nearest_model(model, module))
            else:
                layout.kernel_layer_name, module.__class__ = kernel.__name__, layout
                getattr(module, "prepare", lambda: None)()
    announce(model)
    for module, kind in classes.items():
        if type(module) is not kind and "_old_forward" in vars(module):
            module._old_forward = MethodType(type(module).forward, module)
        # A fused layer does its work. A mixer's scan still comes from the kernels that it has.
        if "_description" in vars(module) and _MIXER not in (names := layer_names(module)):
            config.kernel_mapping.update({name: {} for name in names})
    config.kernel_mapping.update({name: everywhere(kernel) for name, kernel in named.items()})
    model.kernel_config = config
    add_switch(model)
    model.set_use_kernels(True, mode=mode)


@contextmanager
def _undone_on_failure(models: list[Any]) -> Iterator[None]:
    """A Layout refuses some settings, and Transformers refuses any kernel in some processes."""
    modules = [module for model in models for module in model.modules()]
    modules += [f for module in modules for f in getattr(module, "_kernel_funcs", {}).values()]
    classes = [*map(type, modules)]
    tables: list[Any] = [*map(vars, modules)]
    tables += [value for table in tables for value in table.values() if isinstance(value, dict)]
    copies = [table.copy() for table in tables]
    try:
        yield
    except BaseException:
        for module, kind in zip(modules, classes):
            module.__class__ = kind
        for table, before in zip(tables, copies):
            table.clear()
            table.update(before)
        stop_listening()
        raise
