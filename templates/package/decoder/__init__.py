"""A layer's steps, each fused with the norm before it and the residual sum after it.

The functions take the layer's own modules. One that is hooked, wrapped, replaced, quantised,
offloaded or sharded is called, with the values that the stock layer gives it.
"""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor, nn

from .._support.assumptions import value_at
from .._support.replay import called_in_training
from .._support.runtime import autocasts, needs_grad, use_kernel
from ..layer_norm import layer_norm
from ..mlp import activate
from ..rms_norm import rms_norm
from . import branch
from .attention import attend, attend_with_sinks
from .children import (
    NOT_JOINED,
    Copy,
    Joined,
    Mlp,
    Norm,
    describe,
    how_to_compute,
    is_untouched,
    join_norm,
    variant_of,
    weights_of,
)
from .layer_tapes import replayed_layer
from .reference import Settings

__all__ = [
    "Around",
    "Copy",
    "Mlp",
    "Norm",
    "attend",
    "attend_with_sinks",
    "describe",
    "finish",
    "normalize",
    "project_together",
    "replayed_layer",
    "run",
]


class Around(NamedTuple):
    """The steps around a child: `residual + gain * dropout(post_norm(child(norm(x))))`."""

    norm: Any = None
    post_norm: Any = None
    dropout: Any = None
    gain: Any = None
    residual: Optional[Tensor] = None

    def after(self, own_dropout: Any = None) -> "Around":
        """For a child's last projection, which a dropout of the child's own may follow."""
        _, post_norm, dropout, gain, residual = self
        if own_dropout is None or _is_idle(own_dropout):
            return Around(None, post_norm, dropout, gain, residual)
        return Around(None, lambda y: normalize(own_dropout(y), post_norm), dropout, gain, residual)


_NOTHING, _NO_LAYER = Around(), (None, None)
_MOST_LAYERS = 3  # that one launch reads
_rms_norm = called_in_training(rms_norm)
_layer_norm = called_in_training(layer_norm)
_activate = called_in_training(activate)


def run(child: Any, around: Around, /, *args: Any, **kwargs: Any) -> Any:
    """`child(*args, **kwargs)` with the steps around it, on its first argument and first result."""
    how = None if type(child) is nn.Linear else how_to_compute(child)
    if type(how) is Copy:
        return how.forward(child, around, *args, **kwargs)
    if len(args) == 1 and not kwargs:
        if type(child) is nn.Linear:
            x, joined = _enter(args[0], around.norm)
            y = _fused(x, joined, around, [child])
            return finish(child(_apply(x, joined)), around) if y is None else y
        if type(how) is Mlp and not (how.rates and _drops(child, how)):
            return _mlp(args[0], around, child._modules, how)
    if around.norm is not None:
        if args:
            args = (normalize(args[0], around.norm), *args[1:])
        else:
            first = next(iter(kwargs))
            kwargs[first] = normalize(kwargs[first], around.norm)
    return finish(child(*args, **kwargs), around)


def project_together(x: Tensor, norm: Any, layers: list[Any]) -> tuple[Tensor, list[int]]:
    """The outputs of `layers` for `norm(x)` side by side, and the width of each."""
    if len(layers) > _MOST_LAYERS:
        x = normalize(x, norm)
        head, widths = project_together(x, None, layers[:_MOST_LAYERS])
        tail, others = project_together(x, None, layers[_MOST_LAYERS:])
        return torch.cat([head, tail], -1), widths + others
    x, joined = _enter(x, norm)
    y = _fused(x, joined, _NOTHING, layers)
    if y is not None:
        return y, [layer._parameters["weight"].shape[0] for layer in layers]
    x = _apply(x, joined)
    parts = [layer(x) for layer in layers]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0], [part.shape[-1] for part in parts]


def normalize(x: Tensor, norm: Any) -> Tensor:
    """`norm(x)`, or `x` if there is no norm."""
    how = how_to_compute(norm)
    if type(how) is not Norm:
        return x if norm is None else norm(x)
    weight = None if how.weight is None else getattr(norm, how.weight)
    eps, offset, cast_first = variant_of(norm, how)
    if not how.centered and how.bias is None:
        return _rms_norm(x, weight, eps, offset=offset, cast_first=cast_first)
    bias = None if how.bias is None else getattr(norm, how.bias)
    return _layer_norm(
        x, weight, bias, eps, centered=how.centered, offset=offset, cast_first=cast_first
    )


def finish(y: Any, around: Around) -> Any:
    """The steps after the child, one at a time."""
    _, post_norm, dropout, gain, residual = around
    if post_norm is None and dropout is None and gain is None and residual is None:
        return y
    if isinstance(y, tuple):
        return (finish(y[0], around), *y[1:])
    y = normalize(y, post_norm)
    y = y if dropout is None else dropout(y)
    y = y if gain is None else y * gain
    return y if residual is None else residual + y


def _mlp(x: Tensor, around: Around, children: Any, how: Mlp) -> Tensor:
    first, down = [children[name] for name in how.first], children[how.down]
    x, joined = _enter(x, around.norm)
    y = _fused(x, joined, around, first, down, how)
    if y is not None:
        return y
    x = _apply(x, joined)
    if len(first) == 2:
        hidden = _activate(first[0](x), how.activation, up=first[1](x))
    else:
        hidden = _activate(first[0](x), how.activation, gated=how.gated)
    return run(down, around.after(), hidden)


def _drops(mlp: nn.Module, how: Mlp) -> bool:
    """A dropout module has a mode of its own, which need not be the MLP's."""
    for rate in how.rates:
        owner = mlp._modules.get(rate.partition(".")[0], mlp)
        if owner is not None and owner.training and value_at(mlp, rate):
            return True
    return False


def _enter(x: Tensor, norm: Any) -> tuple[Tensor, Joined]:
    """A norm is left for the matmul to take in if it can. Any other is applied here."""
    if norm is None:
        return x, NOT_JOINED
    joined = join_norm(norm, x.dtype)
    return normalize(x, norm) if joined[0] is None else x, joined


def _apply(x: Tensor, joined: Joined) -> Tensor:
    return x if joined[0] is None else branch.fused_norm(x, *joined)


def _fused(
    x: Tensor,
    joined: Joined,
    around: Around,
    first: list[Any],
    down: Any = None,
    mlp: Optional[Mlp] = None,
) -> Optional[Tensor]:
    """`reference.branch`, or None if the linear layers have to be called."""
    if not use_kernel(x) or autocasts(x):
        return None
    layers, last = weights_of(first), _NO_LAYER if down is None else weights_of([down])
    if layers is None or last is None:
        return None
    (scale, variant, centered), (_, post_norm, dropout, gain, residual) = joined, around
    post_scale, post_variant, post_centered = NOT_JOINED
    if post_norm is not None:
        post_scale, post_variant, post_centered = join_norm(post_norm, x.dtype)
    ends_here = (
        (post_norm is None or (post_scale is not None and not post_centered))
        and (dropout is None or _is_idle(dropout))
        and (gain is None or (type(gain) in (int, float) and post_norm is None))
        and (gain is None if residual is None else _is_like(residual, x))
    )
    if not ends_here:
        post_scale, gain, residual = None, None, None
    activation, gated = (None, False) if mlp is None else (mlp.activation, mlp.gated)
    gain = 1.0 if gain is None else gain
    settings = Settings(variant, activation, gated, post_variant, gain, centered)
    tensors = (x.contiguous(), residual, scale, post_scale, *last, *layers)

    training = torch.is_grad_enabled() and needs_grad(*tensors)
    if training and mlp is None and len(first) == 1 and residual is scale is post_scale is None:
        return None  # with nothing to fuse, PyTorch's own node takes less of the host's time
    y = branch.compute(settings, tensors, training)
    return y if ends_here or y is None else finish(y, around)


def _is_idle(dropout: Any) -> bool:
    if type(dropout) is nn.Dropout:
        return not (dropout.training and dropout.p) and is_untouched(dropout)
    return type(dropout) is nn.Identity and is_untouched(dropout)


def _is_like(residual: Any, x: Tensor) -> bool:
    return type(residual) is Tensor and residual.dtype is x.dtype and residual.is_contiguous()
