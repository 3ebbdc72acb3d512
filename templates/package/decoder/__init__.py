"""A layer's steps, each fused with the norm before it and the residual sum after it.

The functions take the layer's own modules. One that fails `is_stock`, such as a hooked or wrapped
one, is called, with the values that the stock layer gives it. A plain LoRA is read, and so is a
quantised weight whose format the package has.
"""

from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor, nn

from .._support import backend
from .._support.assumptions import value_at
from .._support.projection import Projection
from .._support.runtime import autocast_dtype, autocasts, use_kernel, widened_by_autocast
from .._support.stock import is_stock
from ..mlp.activation import activate, cast_for
from ..mlp.reference import MOST_LAYERS, MOST_LORAS
from . import branch
from .adapters import DROPOUT, IDENTITY, is_lora, read_layers
from .attention import attend
from .children import Copy, Mlp, describe, how_to_compute, is_norm
from .reference import Inputs, Settings

__all__ = [
    "Around",
    "Copy",
    "Mlp",
    "attend",
    "call",
    "describe",
    "finish",
    "normalize",
    "project_together",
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


class _Joined(NamedTuple):
    """A norm that a matmul's launch or autograd node takes in."""

    norm: Any = None
    weight: Optional[Tensor] = None


_NOTHING, _NOT_JOINED = Around(), _Joined()


def run(child: Any, around: Around, /, *args: Any, **kwargs: Any) -> Any:
    """`child(*args, **kwargs)` with the steps around it, on its first argument and first result."""
    is_linear = isinstance(child, nn.Linear) or is_lora(child)
    how = None if is_linear else how_to_compute(child)
    if type(how) is Copy:
        return how.forward(child, around, *args, **kwargs)
    if len(args) == 1 and not kwargs:
        if is_linear:
            x, joined = _enter(args[0], around.norm)
            y = _fused(x, joined, around, _read([child], x))
            return finish(child(_apply(x, joined)), around) if y is None else y
        if type(how) is Mlp and not (how.rates and _drops(child, how)):
            return _mlp(args[0], around, child._modules, how)
    return call(child, around, *args, **kwargs)


def call(child: Any, around: Around, /, *args: Any, **kwargs: Any) -> Any:
    """`run`, with the child's own forward."""
    if around.norm is not None:
        if args:
            args = (normalize(args[0], around.norm), *args[1:])
        else:
            first = next(iter(kwargs))
            kwargs[first] = normalize(kwargs[first], around.norm)
    return finish(child(*args, **kwargs), around)


def project_together(x: Tensor, norm: Any, layers: list[Any]) -> tuple[Tensor, list[int]]:
    """The outputs of `layers` for `norm(x)` side by side, (..., widths), and each one's width."""
    if len(layers) > MOST_LORAS and (len(layers) > MOST_LAYERS or all(map(is_lora, layers))):
        return _in_two(normalize(x, norm), layers, MOST_LORAS)
    x, joined = _enter(x, norm)
    weights = _read(layers, x)
    y = _fused(x, joined, _NOTHING, weights)
    if y is not None and weights is not None:
        return y, [layer.outputs() for layer in weights]
    x = _apply(x, joined)
    are_packed = [layer.packing is not None for layer in weights or ()]
    if len({*are_packed}) > 1:  # a checkpoint may leave a mixer's small projections in 16 bits
        return _in_two(x, layers, are_packed.index(not are_packed[0]))
    parts = [layer(x) for layer in layers]
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0], [part.shape[-1] for part in parts]


def _in_two(x: Tensor, layers: list[Any], cut: int) -> tuple[Tensor, list[int]]:
    head, widths = project_together(x, None, layers[:cut])
    tail, others = project_together(x, None, layers[cut:])
    return torch.cat([head, tail], -1), widths + others


def normalize(x: Tensor, norm: Any) -> Tensor:
    """`norm(x)`, or `x` if there is no norm."""
    how = how_to_compute(norm)
    if not is_norm(how):
        return x if norm is None else norm(x)
    weight = None if how.weight is None else getattr(norm, how.weight)
    bias = None if how.bias is None else getattr(norm, how.bias)
    x = widened_by_autocast(x) if how.gives == "autocast" else x
    y = _with_eps(how, norm).apply(x, weight, bias)
    return y.to(weight.dtype) if weight is not None and how.gives == "weight" else y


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
    y = _fused(x, joined, around, _read([*first, down], x), how)
    if y is not None:
        return y
    x = _apply(x, joined)
    if len(first) == 2:
        hidden = activate(first[0](x), how.activation, up=first[1](x))
    else:
        hidden = activate(first[0](x), how.activation, gated=how.gated)
    return run(down, around.after(), cast_for(down, hidden) if how.casts else hidden)


def _drops(mlp: nn.Module, how: Mlp) -> bool:
    """A dropout module has a mode of its own, which need not be the MLP's."""
    for rate in how.rates:
        owner = mlp._modules.get(rate.partition(".")[0], mlp)
        if owner is not None and owner.training and value_at(mlp, rate):
            return True
    return False


def _with_eps(how: Any, norm: nn.Module) -> Any:
    """`how`, with the value of the norm's eps in place of the attribute's name."""
    eps, *others = how
    return type(how)(getattr(norm, eps), *others) if isinstance(eps, str) else how


def _join(norm: Any, x: Tensor, dtype: torch.dtype) -> _Joined:
    """A matmul can take in a norm that has no bias, and that keeps to `dtype`, its input's."""
    how = how_to_compute(norm)
    if not is_norm(how) or how.bias is not None:
        return _NOT_JOINED
    weight = norm._parameters.get(how.weight)
    widens = how.gives == "autocast" and autocast_dtype(x) is not None
    if weight is None or weight.dtype is not dtype or widens:
        return _NOT_JOINED
    return _Joined(_with_eps(how, norm), weight)


def _enter(x: Tensor, norm: Any) -> tuple[Tensor, _Joined]:
    """A norm is left for the matmul to take in if it can. Any other is applied here."""
    if norm is None:
        return x, _NOT_JOINED
    joined = _join(norm, x, x.dtype)
    return normalize(x, norm) if joined.norm is None else x, joined


def _apply(x: Tensor, joined: _Joined) -> Tensor:
    return x if joined.norm is None else joined.norm.apply(x, joined.weight)


def _read(layers: list[Any], x: Tensor) -> Optional[list[Projection]]:
    """The layers' weights, or None if they have to be called. A compiler fuses casts itself."""
    if not use_kernel(x) or autocast_dtype(x) not in (None, *backend.DTYPES):
        return None
    return None if torch.compiler.is_compiling() and autocasts(x) else read_layers(layers, x)


def _fused(
    x: Tensor,
    joined: _Joined,
    around: Around,
    layers: Optional[list[Projection]],
    mlp: Optional[Mlp] = None,
) -> Optional[Tensor]:
    """`reference.branch`, or None if the layers have to be called. An MLP's last one is `down`."""
    if layers is None:
        return None
    first, down = (layers, None) if mlp is None else (layers[:-1], layers[-1])
    autocast = None if torch.compiler.is_compiling() else autocast_dtype(x)
    dtype = x.dtype if autocast is None else autocast
    _, post_norm, dropout, gain, residual = around
    post = _NOT_JOINED if post_norm is None else _join(post_norm, x, dtype)
    may_be_wide = autocast is not None and post_norm is None
    ends_here = (
        (post_norm is None or (post.norm is not None and not post.norm.centered))
        and (dropout is None or _is_idle(dropout))
        and (gain is None or (type(gain) in (int, float) and post_norm is None))
        and (gain is None if residual is None else _can_add(residual, dtype, may_be_wide))
    )
    if not ends_here:
        post, gain, residual = _NOT_JOINED, None, None
    activation, gated = (None, False) if mlp is None else (mlp.activation, mlp.gated)
    gain = 1.0 if gain is None else gain
    y = branch.compute(
        Settings(joined.norm, activation, gated, post.norm, gain, autocast),
        Inputs(x.contiguous(), tuple(first), down, residual, joined.weight, post.weight),
    )
    return y if ends_here or y is None else finish(y, around)


def _is_idle(dropout: Any) -> bool:
    if type(dropout) is nn.Dropout:
        return not (dropout.training and dropout.p) and is_stock(dropout, DROPOUT)
    return is_stock(dropout, IDENTITY)


def _can_add(residual: Any, dtype: torch.dtype, may_be_wide: bool) -> bool:
    """Under autocast, a model with float32 weights keeps its residual in float32."""
    if type(residual) is not Tensor or not residual.is_contiguous():
        return False
    return residual.dtype is dtype or (may_be_wide and residual.dtype is torch.float32)
