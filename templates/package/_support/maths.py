"""Functions of float32 tiles that `triton.language` lacks.

They avoid libdevice, so that the same code runs on every GPU and under Triton's interpreter.
"""

import triton
import triton.language as tl


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """It can't overflow, and `exp2` and `rsqrt` are one instruction each."""
    small = tl.exp2(-1.4426950408889634 * tl.abs(x))
    large = tl.rsqrt((1 + small) * (1 + small))
    return tl.where(x >= 0, large, small * large)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    share = sigmoid(x)
    return share + x * share * (1 - share)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return 0.5 * x * (1 + tl.erf(0.7071067811865476 * x))


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    density = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    return 0.5 * (1 + tl.erf(0.7071067811865476 * x)) + x * density


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """`(1 + tanh(u)) / 2` is `sigmoid(2u)`."""
    return x * sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))


@triton.jit
def gelu_tanh_slope(x: tl.tensor) -> tl.tensor:
    share = sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    return share + x * share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)


@triton.jit
def mish(x: tl.tensor) -> tl.tensor:
    return x * _tanh_of_softplus(x)[0]


@triton.jit
def mish_slope(x: tl.tensor) -> tl.tensor:
    share, rest = _tanh_of_softplus(x)
    return share + tl.where(x > 20, 0.0, x * sigmoid(x) * rest * (1 + share))


@triton.jit
def _tanh_of_softplus(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And one less that, from a single exponential. Past 20 it is one in float32."""
    power = tl.exp(tl.where(x > 20, 20.0, x))
    above = power * (power + 2)
    return above / (above + 2), 2 / (above + 2)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """`exp(x) - 1`, from its series near zero, where the subtraction would cancel."""
    near = tl.abs(x) < 0.35
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * series))
    return tl.where(near, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """`log(1 + x)`, corrected for the rounding of the sum."""
    total = 1 + x
    return tl.log(total) + tl.where(tl.abs(x) < 0.5, (x - (total - 1)) / total, 0.0)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    change = expm1(-2 * tl.abs(x))
    magnitude = -change / (2 + change)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    # The square of a huge value would overflow, and there the fraction is one.
    fraction = tl.where(size > 1e9, 1.0, size / (1 + tl.sqrt(1 + size * size)))
    magnitude = log1p(size + size * fraction)
    return tl.where(x < 0, -magnitude, magnitude)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    """It tests a whole tile for a large angle. `tl.sin` tests each element, and is slower."""
    if _has_large_angle(x):
        result = tl.sin(x)
    else:
        rest, sign = _less_half_turns(x)
        square = rest * rest
        series = 1 / 362880 - square * (1 / 39916800 - square * (1 / 6227020800))
        series = 1 / 6 - square * (1 / 120 - square * (1 / 5040 - square * series))
        result = sign * (rest - rest * square * series)
    return result


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    if _has_large_angle(x):
        result = tl.cos(x)
    else:
        rest, sign = _less_half_turns(x)
        square = rest * rest
        series = 1 / 40320 - square * (1 / 3628800 - square * (1 / 479001600))
        series = 1 / 2 - square * (1 / 24 - square * (1 / 720 - square * series))
        result = sign * (1 - square * series)
    return result


@triton.jit
def _has_large_angle(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(x) + tl.zeros((1,), tl.float32)) > 8192


@triton.jit
def _less_half_turns(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`x - kπ` for the nearest whole `k`, and `(-1)^k`. π is in parts, whose products are exact."""
    shifted = x * 0.3183098861837907 + 12582912.0  # 1.5 * 2^23, so that `k` is in the last bits
    turns = shifted - 12582912.0
    rest = x - turns * 3.140625 - turns * 9.67502593994140625e-4 - turns * 1.509957990978376e-7
    return rest, tl.where((shifted.to(tl.int32, bitcast=True) & 1) == 1, -1.0, 1.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0.0, x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """As in PyTorch, a finite negative base needs a whole exponent, and one to any power is one."""
    one = tl.full((), 1.0, tl.float32)  # either argument may be a Python number
    x, exponent = tl.broadcast(x * one, exponent * one)
    is_one = (exponent == 0) | (tl.abs(x) == 1)
    size = tl.exp2(tl.where(is_one, 0.0, exponent * tl.log2(tl.abs(x))))
    is_whole = tl.floor(exponent) == exponent
    is_odd = is_whole & (2 * tl.floor(0.5 * exponent) != exponent)
    signed = tl.where(is_odd & (x.to(tl.int32, bitcast=True) < 0), -size, size)
    return tl.where((x < 0) & (x > float("-inf")) & ~is_whole, float("nan"), signed)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    """On a GPU, `tl.floor` takes a subnormal number for zero."""
    whole = tl.floor(x)
    return tl.where(whole > x, -1.0, whole)


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return -floor(-x)


@triton.jit
def nearest_integer(x: tl.tensor) -> tl.tensor:
    """A half goes to the even neighbour."""
    low = tl.floor(x)
    is_odd = low != 2 * tl.floor(0.5 * low)
    return tl.where((x - low > 0.5) | ((x - low == 0.5) & is_odd), low + 1, low)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is, as in PyTorch."""
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def share_if_larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """The derivative of `maximum(a, b)` by `a`. As in PyTorch, equal arguments get half each."""
    return tl.where(a < b, 0.0, tl.where(a == b, 0.5, 1.0))


@triton.jit
def row_sum(x: tl.tensor, in_row: tl.tensor) -> tl.tensor:
    """One column, with the sum of each row of a tile that may be wider than the rows are."""
    return tl.sum(tl.where(in_row, x, 0.0), axis=1, keep_dims=True)


@triton.jit
def first_in_row(chosen: tl.tensor) -> tl.tensor:
    return chosen & (tl.cumsum(chosen.to(tl.int32), axis=1) == 1)


@triton.jit
def row_max(x: tl.tensor, in_row: tl.tensor) -> tl.tensor:
    """NaN if the row holds one, as in PyTorch. `tl.max` alone would skip it."""
    x = tl.where(in_row, x, float("-inf"))
    nan = tl.sum(tl.where(x == x, 0.0, x), axis=1, keep_dims=True)
    return tl.max(x, axis=1, keep_dims=True) + nan
