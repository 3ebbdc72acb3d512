"""The table's norms."""

from collections.abc import Sequence
from typing import Any

import torch

from ...plan.probing import NoMatch
from ..code import Expr
from .operations import Operand, detach, operation, rsqrt, square
from .reductions import Dims, mean
from .values import Host, Traced, code_of
from .views import unflatten


@operation("layer_norm")
def layer_norm(
    input: Traced,
    normalized_shape: Host | Sequence[int],
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Operand = 1e-5,
) -> Traced:
    dim = _last_dims(normalized_shape)
    y = _scaled(input - mean(input, dim, True), dim, weight, eps)
    code = _norm_call("layer_norm", input, dim, weight, bias, eps)
    return (y if bias is None else y + bias).but(dtype=input.dtype, code=code)


@operation("rms_norm")
def rms_norm(
    input: Traced,
    normalized_shape: Host | Sequence[int],
    weight: Traced | None = None,
    eps: Traced | None = None,
) -> Traced:
    dim = _last_dims(normalized_shape)
    code = _norm_call("rms_norm", input, dim, weight, eps)
    # The default is that of the dtype that PyTorch computes in.
    y = _scaled(input, dim, weight, torch.finfo(torch.float32).eps if eps is None else eps)
    return y.but(dtype=input.dtype, code=code)


@operation("group_norm")
def group_norm(
    input: Traced,
    num_groups: Host | int,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Operand = 1e-5,
) -> Traced:
    groups = unflatten(input, 1, [num_groups, -1])
    y = _standardized(groups, range(2, len(groups.dims)), eps)
    return _by_channel(y.but(dims=input.dims), weight, bias).but(dtype=input.dtype)


@operation("instance_norm")
def instance_norm(
    input: Traced,
    *,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Operand = 1e-5,
) -> Traced:
    if len(input.dims) < 3:
        raise NoMatch("it takes an instance norm of a tensor with no positions")
    y = _standardized(input, range(2, len(input.dims)), eps)
    return _by_channel(y, weight, bias).but(dtype=input.dtype)


@operation("batch_norm")
def batch_norm(
    input: Traced,
    running_mean: Traced | None,
    running_var: Traced | None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    training: bool = False,
    momentum: Operand = 0.1,
    eps: Operand = 1e-5,
) -> Traced:
    if running_mean is None and running_var is None and training:
        y = _standardized(input, [0, *range(2, len(input.dims))], eps)
    elif running_mean is None or running_var is None or training:
        raise NoMatch("it overwrites its running statistics")
    else:
        centre, variance = (_per_channel(detach(v), input) for v in (running_mean, running_var))
        y = (input - centre) * rsqrt(variance + eps)
    return _by_channel(y, weight, bias).but(dtype=input.dtype)


def _standardized(x: Traced, dim: Dims, eps: Operand) -> Traced:
    return _scaled(x - mean(x, dim, True), dim, None, eps)


def _per_channel(values: Traced, x: Traced) -> Traced:
    """[channels] as [channels, 1, ...], to broadcast against `x`."""
    if len(values.dims) != 1 or len(x.dims) < 2:
        raise NoMatch("its norm's parameters aren't one for each channel")
    return values.but(dims=(*values.dims, *[()] * (len(x.dims) - 2)))


def _by_channel(x: Traced, weight: Traced | None, bias: Traced | None) -> Traced:
    x = x if weight is None else x * _per_channel(weight, x)
    return x if bias is None else x + _per_channel(bias, x)


def _last_dims(shape: Any) -> list[int]:
    return list(range(-len(shape.value if isinstance(shape, Host) else shape), 0))


def _scaled(x: Traced, dim: Dims, weight: Traced | None, eps: Operand) -> Traced:
    y = x * rsqrt(mean(square(x), dim, True) + eps)
    return y if weight is None else y * weight


def _norm_call(name: str, x: Traced, dim: list[int], *rest: Any) -> Expr:
    """The stock call, with the shape taken from a tensor and not from the module."""
    places = [f"{{{index}}}" for index in range(1, len(rest) + 1)]
    shape = f"{{0}}.shape[{dim[0]}:]"
    given = [place for place, value in zip(places, rest, strict=True) if value is not None]
    return Expr(
        f"F.{name}({{0}}, {shape}, {', '.join(places)})",
        tuple(map(code_of, (x, *rest))),
        hint="normalized",
        maths=f"{name}({', '.join(['{0}', *given])})",
    )
