"""Giving a model its mapping of kernels, and making `model.use_kernels` count for Layouts too.

To turn kernels off, Transformers gives each module its class's `forward` back, and a Layout's is
the kernel. So the model also gets a `Switch`, which the loader binds and unbinds with the rest.
"""

from typing import Any, Callable, NamedTuple

from torch import nn

from .layout_base import LayoutBase
from .stock_code import PACKAGE

_DEVICES = ("cpu", "cuda", "rocm", "xpu", "mps")


class Switch(nn.Module):
    """A model's Layouts and their children share one, as their `_switch`: see `is_switched_off`."""

    kernel_layer_name = f"{PACKAGE}.Switch"

    def forward(self) -> None:
        pass


class _On(nn.Module):
    can_torch_compile = True

    def forward(self) -> None:
        pass


class _Loaded(NamedTuple):
    """In place of one of the loader's repositories, for a class that is here already."""

    layer: type
    layer_name: str

    def load(self) -> type:
        return self.layer


def everywhere(layer: type) -> dict[str, Any]:
    """An entry of a mapping, for any device and mode."""
    from kernels import Mode

    return {device: {Mode.FALLBACK: _Loaded(layer, layer.__name__)} for device in _DEVICES}


def when_loaded(layout: nn.Module, action: Callable[[Any, Any], None]) -> None:
    """Call `action(layout, model)` once the weights are there, and a quantiser has had its turn."""
    vars(layout).setdefault("_when_loaded", []).append(action)


def add_switch(model: Any) -> None:
    """`model.kernel_config` must be ready for the loader. It is completed here."""
    from transformers.integrations.hub_kernels import get_kernel_mapping_transformers

    for layout in [*model.modules()]:
        for action in vars(layout).pop("_when_loaded", ()):
            action(layout, model)
    config, switch = model.kernel_config, Switch()
    vars(model).setdefault("_kernel_funcs", {})[switch.kernel_layer_name] = switch
    config.kernel_mapping[switch.kernel_layer_name] = everywhere(_On)
    for module in model.modules():
        if isinstance(module, LayoutBase) or type(module).__module__.startswith(PACKAGE):
            for part in module.modules():  # a derived kernel asks about the children
                vars(part)["_switch"] = switch

    # An entry with no device leaves a layer as it is, without a warning at every `train()`.
    inherits = config.inherit_mapping and not config.use_local_kernel
    for name in layer_names(model) - {*(get_kernel_mapping_transformers() if inherits else ())}:
        config.kernel_mapping.setdefault(name, {})


def layer_names(model: nn.Module) -> set[str]:
    """The names that a mapping can give a kernel to."""
    modules = [*model.modules()]
    modules += [f for module in modules for f in getattr(module, "_kernel_funcs", {}).values()]
    return {m.kernel_layer_name for m in modules if getattr(m, "kernel_layer_name", None)}
