"""The table's activations. The tracer deals with their `inplace` argument."""

from .operations import (
    Entry,
    Operand,
    absolute,
    expm1,
    operation,
    primitive,
    sigmoid,
    tanh,
    where,
)
from .values import Traced

_softplus = primitive("softplus", "maths.softplus({0})", lambda g, y, x: [g * sigmoid(x)])


@operation("relu")
def relu(x: Traced, inplace: bool = False) -> Traced:
    return where(x <= 0, 0, x)


@operation("leaky_relu")
def leaky_relu(x: Traced, negative_slope: Operand = 0.01, inplace: bool = False) -> Traced:
    return where(x > 0, x, x * negative_slope)


@operation("threshold")
def threshold(x: Traced, threshold: Traced, value: Traced, inplace: bool = False) -> Traced:
    return where(x <= threshold, value, x)


@operation("prelu")
def prelu(x: Traced, weight: Traced) -> Traced:
    """With several slopes, there is one for each position along dimension 1."""
    dims = (*weight.dims, *[()] * (len(x.dims) - 2)) if any(weight.dims) else weight.dims
    return leaky_relu(x, weight.but(dims=dims))


@operation("hardtanh")
def hardtanh(
    x: Traced, min_val: Operand = -1.0, max_val: Operand = 1.0, inplace: bool = False
) -> Traced:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@operation("relu6")
def relu6(x: Traced, inplace: bool = False) -> Traced:
    return hardtanh(x, 0.0, 6.0)


@operation("hardsigmoid")
def hardsigmoid(x: Traced, inplace: bool = False) -> Traced:
    return relu6(x + 3) / 6


@operation("hardswish")
def hardswish(x: Traced, inplace: bool = False) -> Traced:
    return x * hardsigmoid(x)


@operation("elu")
def elu(x: Traced, alpha: Operand = 1.0, inplace: bool = False) -> Traced:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


@operation("celu")
def celu(x: Traced, alpha: Operand = 1.0, inplace: bool = False) -> Traced:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x) / alpha))


@operation("selu")
def selu(x: Traced, inplace: bool = False) -> Traced:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


@operation("softshrink")
def softshrink(x: Traced, lambd: Operand = 0.5) -> Traced:
    return where(absolute(x) <= lambd, 0, where(x > 0, x - lambd, x + lambd))


@operation("hardshrink")
def hardshrink(x: Traced, lambd: Operand = 0.5) -> Traced:
    return where(absolute(x) <= lambd, 0, x)


@operation("tanhshrink")
def tanhshrink(x: Traced) -> Traced:
    return x - tanh(x)


def _activation(name: str) -> Entry:
    """A function that `maths` has, with its derivative beside it."""
    slope = primitive(f"_{name}_slope", f"maths.{name}_slope({{0}})", hint="slope")
    return primitive(
        f"_{name}", f"maths.{name}({{0}})", lambda g, y, x: [g * slope(x)], hint="activated"
    )


_silu, _gelu, _gelu_tanh, _mish = map(_activation, ("silu", "gelu", "gelu_tanh", "mish"))


@operation("silu")
def silu(x: Traced, inplace: bool = False) -> Traced:
    return _silu(x)


@operation("gelu")
def gelu(x: Traced, approximate: str = "none") -> Traced:
    return _gelu_tanh(x) if approximate == "tanh" else _gelu(x)


@operation("softplus")
def softplus(x: Traced, beta: Operand = 1, threshold: float = 20) -> Traced:
    if threshold < 20:  # from there on, the exact function equals `x` in float32
        return where(x * beta > threshold, x, _softplus(x * beta) / beta)
    return _softplus(x * beta) / beta


@operation("mish")
def mish(x: Traced, inplace: bool = False) -> Traced:
    return _mish(x)


@operation("logsigmoid")
def logsigmoid(x: Traced) -> Traced:
    return -_softplus(-x)


@operation("softsign")
def softsign(x: Traced) -> Traced:
    return x / (1 + absolute(x))
