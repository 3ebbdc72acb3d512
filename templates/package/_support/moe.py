"""Giving a mixture's experts and router a kernel, from the Layout of the block that holds them.

They can't be Layouts themselves. The loader replaces a Layout's `forward`, which is where expert
parallelism puts its dispatch, and it fails if a quantiser has replaced a Layout.
"""

from typing import Any, Callable

from torch import Tensor, nn


def take_over(block: nn.Module, path: str, cls: type) -> Any:
    """Make the module at `path` in `block` a `cls`, which extends its class and changes no state.

    Returns the module, or None if it is left as it is.
    """
    child: Any = dict(block.named_modules()).get(path)
    if type(child) is not cls.__bases__[0]:  # a dense layer, or another kernel's Layout
        return None
    if getattr(getattr(child, "config", None), "quantization_config", None):
        _stay_registered(block)
    child.__class__ = cls
    return child


def _stay_registered(block: Any) -> None:
    """MXFP4 keeps only the block's router, and the loader must still find the kernel's name.

    It looks for the name on instances, but binds a `forward` only where a class has it.
    """
    for child in block.children():
        if not hasattr(child, "kernel_layer_name"):
            child.kernel_layer_name = getattr(block, "kernel_layer_name", None)


def is_experts(module: nn.Module) -> bool:
    """Whether it has Transformers' experts interface."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def stock_gate(experts: Any) -> Callable[[Tensor], Tensor]:
    return experts._apply_gate if experts.has_gate else experts.act_fn


def is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(vars(module).get("_hf_hook"), "offload", False))
