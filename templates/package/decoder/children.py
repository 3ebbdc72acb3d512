"""What a layer knows of its children, and whether it may still do their work in their place.

A Layout describes each child as it is built. The description is kept on the child, so a module
that replaces or wraps it has none, and is called.
"""

from typing import Any, Callable, NamedTuple, Optional, Union

import torch
from torch import Tensor, nn

from .._support.assumptions import require_values
from .._support.runtime import fall_back, has_hooks, is_wrapped
from .._support.stock_source import fingerprint
from ..mlp import activation_name
from .reference import NO_NORM, Variant

# A norm that a matmul takes in: its weight, or None for no norm, and whether it is centered.
Joined = tuple[Optional[Tensor], Variant, bool]
NOT_JOINED: Joined = None, NO_NORM, False


class Norm(NamedTuple):
    """The variant of `layer_norm` that a child computes. Strings name its attributes."""

    eps: Union[str, float]
    weight: Optional[str] = "weight"
    bias: Optional[str] = None
    centered: bool = False
    offset: float = 0.0
    cast_first: bool = False


class Mlp(NamedTuple):
    """`down(activation(first(x)))`. Strings name its children, or the activation itself."""

    first: tuple[str, ...]
    activation: str
    down: str
    gated: bool = False
    rates: tuple[str, ...] = ()  # the attributes that hold its dropout rates


class Copy(NamedTuple):
    """A copy of the child's forward, with fused steps. It takes the child and an `Around` first."""

    forward: Callable[..., Any]
    fingerprint: str  # of the stock forward that was copied


class _Description(NamedTuple):
    kind: type
    how: Union[Norm, Mlp, Copy, None]
    skipped: tuple[str, ...]  # its children that the kernels don't call


def describe(
    layer: nn.Module,
    paths: list[str],
    stock: str,
    how: Union[Norm, Mlp, Copy],
    skips: tuple[str, ...] = (),
    assumes: Optional[dict[str, Any]] = None,
) -> None:
    """Note `how` to compute those modules at `paths` whose class is named `stock`.

    `skips` are their children that then aren't called. A module whose settings differ from
    `assumes` is left to its own code.
    """
    modules = dict(layer.named_modules())
    for child in [modules[path] for path in paths if path in modules]:
        name = type(child).__name__
        if name != stock and not (isinstance(how, Norm) and name.endswith("Layout")):
            continue
        fitted = _fitted(child, how, (assumes or {}) if name == stock else {})
        if fitted is not None and all(part in child._modules for part in skips):
            vars(child)["_description"] = _Description(type(child), fitted, skips)
            for part in map(child.get_submodule, skips):
                vars(part).setdefault("_description", _Description(type(part), None, ()))


def _fitted(child: Any, how: Any, assumes: dict[str, Any]) -> Any:
    """`how` for this instance, or None if it computes something else."""
    try:
        require_values(child, assumes)
    except ValueError:
        return None
    if isinstance(how, Norm):
        return how if {*dict(child.named_parameters())} == {how.weight, how.bias} - {None} else None
    if isinstance(how, Copy) and fingerprint(type(child)) not in (how.fingerprint, None):
        fall_back(f"{type(child).__name__}.forward has changed since this package copied it")
        return None
    if isinstance(how, Mlp) and how.activation in child._modules:
        try:
            return how._replace(activation=activation_name(child._modules[how.activation]))
        except (ValueError, RuntimeError):  # one with weights is still on the meta device
            return None
    return how


def how_to_compute(child: Any) -> Any:
    """The child's `Norm`, `Mlp` or `Copy`, or None if it has to be called."""
    if not isinstance(child, nn.Module) or "_description" not in child.__dict__:
        return None
    kind, how, skipped = child._description
    if kind is not type(child) or not is_untouched(child):
        return None
    for name in skipped:
        part = child._modules.get(name)
        if part is None or "_description" not in part.__dict__:
            return None
        if part._description.kind is not type(part) or not is_untouched(part):
            return None
    return how


def is_untouched(module: Any) -> bool:
    """Whether a call of `module` runs its own forward and nothing else."""
    if has_hooks(module) and (
        has_hooks(module, but_forward=True) or not _are_idle_recorders(module._forward_hooks)
    ):
        return False
    return not is_wrapped(module)


def _are_idle_recorders(hooks: Any) -> bool:
    """Whether these are hooks of Transformers, for outputs that this call hasn't asked for.

    One call with `output_hidden_states` leaves a hook on every attention for good. With gradients
    it counts as any other, since a checkpointed layer has to take the same path again in backward.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    for hook in hooks.values():
        if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
            return False
        cells = dict(zip(hook.__code__.co_freevars, hook.__closure__))
        collector = hook.__globals__.get("_active_collector")
        if not collector or "key" not in cells:
            return False
        if cells["key"].cell_contents in (collector.get() or ()):
            return False
    return True


def weights_of(layers: list[Any]) -> Optional[list[Any]]:
    """The weight and the bias of each layer in turn, unless one of them has to be called.

    A sharded or quantised weight is of another class than `nn.Parameter`.
    """
    tensors: list[Any] = []
    for layer in layers:
        if type(layer) is not nn.Linear or not is_untouched(layer):
            return None
        parameters = layer._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias", False)
        if type(weight) is not nn.Parameter or not (bias is None or type(bias) is nn.Parameter):
            return None
        tensors += (weight, bias)
    return tensors


def join_norm(norm: Any, dtype: torch.dtype) -> Joined:
    """The norm as a matmul's launch or node takes it in, which none does if it has a bias."""
    how = how_to_compute(norm)
    if type(how) is Norm and how.bias is None:
        weight = norm._parameters.get(how.weight)
        if type(weight) is nn.Parameter and weight.dtype is dtype:
            return weight, variant_of(norm, how), how.centered
    return NOT_JOINED


def variant_of(norm: nn.Module, how: Norm) -> Variant:
    eps = getattr(norm, how.eps) if isinstance(how.eps, str) else how.eps
    return eps, how.offset, how.cast_first
