"""What a layer knows of its children: how to compute each, and what that takes for granted.

A Layout describes each child as it is built. The description is kept on the child, so a module
that replaces or wraps it has none, and is called.
"""

from typing import Any, Callable, NamedTuple, Optional

from torch import nn

from .._support.assumptions import other_setting
from .._support.layout_base import LayoutBase
from .._support.stock import Stock, as_built, is_stock, stock_class
from ..mlp.reference import activation_name


class Mlp(NamedTuple):
    """`down(activation(first(x)))`. Strings name its children, or the activation itself."""

    first: tuple[str, ...]
    activation: str
    down: str
    gated: bool = False
    rates: tuple[str, ...] = ()  # the attributes that hold its dropout rates
    casts: bool = False  # it gives `down` its input in the dtype of its weight


class Copy(NamedTuple):
    """The child's forward with fused steps. It takes the child and an `Around` first."""

    forward: Callable[..., Any]
    fingerprint: str  # of the stock forward that it stands for


class Description(NamedTuple):
    how: Any  # an `Mlp`, a `Copy`, or a norm: see `rms_norms.py`
    stock: Stock


def describe(
    layer: nn.Module,
    paths: list[str],
    stock: str,
    how: Any,
    skips: tuple[str, ...] = (),
    assumes: Optional[dict[str, Any]] = None,
) -> None:
    """Note `how` to compute those modules at `paths` whose class is named `stock`.

    `skips` are their children that then aren't called, and `assumes` the settings that `how` is
    right for.
    """
    settings = dict(assumes or {})
    classes = {name: settings.pop(name) for name in skips if name in settings}
    copied = how.fingerprint if isinstance(how, Copy) else None
    modules = dict(layer.named_modules())
    for child in [modules[path] for path in paths if path in modules]:
        has_skips = all(name in child._modules for name in skips)
        if stock_class(child).__name__ != stock or not has_skips or other_setting(child, classes):
            continue
        if fitted := _fitted(child, how):
            taken = Stock(type(child), settings, as_built(child, skips), copied=copied)
            vars(child)["_description"] = Description(fitted, taken)


def _fitted(child: Any, how: Any) -> Any:
    """`how` for this instance, or None if it computes something else."""
    if is_norm(how):
        has_weights = {*dict(child.named_parameters())} == {how.weight, how.bias} - {None}
        return how if has_weights and isinstance(child, stock_class(child)) else None
    if isinstance(child, LayoutBase):  # it has a kernel of its own
        return None
    if isinstance(how, Mlp) and how.activation in child._modules:
        try:
            return how._replace(activation=activation_name(child._modules[how.activation]))
        except (ValueError, RuntimeError):  # one with weights is still on the meta device
            return None
    return how


def is_norm(how: Any) -> bool:
    return how is not None and type(how) not in (Mlp, Copy)


def how_to_compute(child: Any) -> Any:
    """The `how` of the child's description, or None if the child has to be called."""
    if not isinstance(child, nn.Module) or "_description" not in child.__dict__:
        return None
    how, stock = child._description
    return how if is_stock(child, stock) else None
