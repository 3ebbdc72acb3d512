"""The table of operations. An entry is named after the torch function or method.

A primitive gives its Triton expression and its derivative. Any other entry is a Python function
of primitives, and its derivative follows from theirs. Parameters that are annotated `Traced` take
tensors and run-time numbers. Any other parameter is fixed in the kernel, and the layer guards it.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...plan.probing import NoMatch
from .values import (
    CONSTANT,
    OPERATIONS,
    ROUND,
    SCALAR,
    Host,
    Node,
    Primitive,
    Traced,
    combined,
    lifted,
    node,
)

Operand = Traced | float
Entry = Callable[..., Traced]

# CUDA autocast runs these in float32.
WIDENED_BY_AUTOCAST = frozenset(
    """
    _linalg_norm binary_cross_entropy_with_logits cosh cosine_similarity exp expm1 group_norm
    huber_loss kl_div l1_loss layer_norm log log10 log1p log2 log_softmax logsumexp mse_loss norm
    normalize pairwise_distance pow reciprocal rms_norm rsqrt sinh smooth_l1_loss softmax softmin
    softplus square sum tan vector_norm
    """.split()  # noqa: SIM905
)
_KEEP_INTEGERS = {"add", "sub", "mul", "neg", "abs", "square", "where", "minimum", "maximum"}
_KEEP_INTEGERS |= {"floor", "ceil", "round", "detach", "_pow"}


def operation(*names: str) -> Callable[[Entry], Entry]:
    def register(entry: Entry) -> Entry:
        OPERATIONS.update(dict.fromkeys(names, entry))
        return entry

    return register


def primitive(
    names: str, triton: str, gradients: Callable[..., Sequence[Any]] | None = None, **traits: Any
) -> Entry:
    op = Primitive(names.split()[0], triton, gradients, **traits)
    count = sum(f"{{{index}}}" in triton for index in range(3))

    def entry(*operands: Traced) -> Traced:
        if len(operands) != count:
            raise NoMatch(f"it calls `{op.name}` with {len(operands)} arguments")
        operands = tuple(map(lifted, operands))
        args = [operand.node for operand in operands]
        if not op.boolean:  # Triton's arithmetic on booleans wraps around
            conditions = op.name == "where"
            if all(arg.op.boolean for arg in args[conditions:]):
                raise NoMatch(f"it applies `{op.name}` to booleans alone")
            args[conditions:] = [node(_NUMBER, a) if a.op.boolean else a for a in args[conditions:]]
        return combined(_simplified(op, *args), operands, keeps_integers=op.name in _KEEP_INTEGERS)

    _PRIMITIVES[op.name] = op
    return operation(*names.split())(entry)


_PRIMITIVES: dict[str, Primitive] = {}
_NUMBER = Primitive("number", "{0}.to(tl.float32)", hint="indicator")


def _simplified(op: Primitive, *args: Node) -> Node:
    """Drops the ones, zeros and double negatives that differentiation leaves behind."""
    ops = _PRIMITIVES
    constants = [arg.detail if arg.op is CONSTANT else None for arg in args]
    negated = [arg.op.name == "neg" for arg in args]
    match op.name, constants:
        case "neg", [float(a)]:
            return node(CONSTANT, detail=-a)
        case "mul", [float(a), float(b)]:
            return node(CONSTANT, detail=a * b)
        case ("mul", [1.0, _]) | ("add", [0.0, _]):
            return args[1]
        case ("mul" | "div", [_, 1.0]) | ("add" | "sub", [_, 0.0]):
            return args[0]
        case "mul", _ if args[0] is args[1]:
            return node(ops["square"], args[0])
        case "neg", _ if negated[0]:
            return args[0].args[0]
        case "add", _ if any(negated):
            kept, subtracted = args if negated[1] else args[::-1]
            return _simplified(ops["sub"], kept, subtracted.args[0])
        case "mul" | "div", _ if negated[0]:
            return _simplified(ops["neg"], _simplified(op, args[0].args[0], args[1]))
    return node(op, *args)


# Arithmetic. In a derivative, `g` is the gradient of the result `y`.
add = primitive("add", "{0} + {1}", lambda g, y, a, b: [g, g], hint="summed")
sub = primitive("sub subtract", "{0} - {1}", lambda g, y, a, b: [g, -g], hint="difference")
mul = primitive("mul multiply", "{0} * {1}", lambda g, y, a, b: [g * b, g * a], hint="product")
div = primitive(
    "div divide true_divide", "{0} / {1}", lambda g, y, a, b: [g / b, -(g / b * y)], hint="ratio"
)
neg = primitive("neg negative", "-{0}", lambda g, y, x: [-g], hint="negated")
square = primitive("square", "{0} * {0}", lambda g, y, x: [2 * g * x], hint="squared")
reciprocal = primitive("reciprocal", "1.0 / {0}", lambda g, y, x: [-g * y * y], hint="inverse")
sqrt = primitive("sqrt", "tl.sqrt({0})", lambda g, y, x: [0.5 * g / y], hint="root")
rsqrt = primitive("rsqrt", "tl.rsqrt({0})", lambda g, y, x: [-0.5 * g * y * y * y], hint="rstd")
absolute = primitive("abs absolute", "tl.abs({0})", lambda g, y, x: [g * sign(x)], hint="magnitude")
detach = primitive("detach", "{0}")
primitive("floor", "maths.floor({0})")
primitive("ceil", "maths.ceil({0})")
primitive("round", "maths.nearest_integer({0})", hint="nearest")

# Functions that Triton lacks, or that its interpreter does, are in `_support/maths.py`.
exp = primitive("exp", "tl.exp({0})", lambda g, y, x: [g * y], roles=("exponent",))
expm1 = primitive("expm1", "maths.expm1({0})", lambda g, y, x: [g * (y + 1)])
log = primitive("log", "tl.log({0})", lambda g, y, x: [g / x])
log1p = primitive("log1p", "maths.log1p({0})", lambda g, y, x: [g / (1 + x)])
sin = primitive(
    "sin", "maths.sin({0})", lambda g, y, x: [g * cos(x)], hint="sine", roles=("angle",)
)
cos: Entry = primitive(
    "cos", "maths.cos({0})", lambda g, y, x: [-g * sin(x)], hint="cosine", roles=("angle",)
)
primitive("tan", "tl.sin({0}) / tl.cos({0})", lambda g, y, x: [g * (1 + y * y)], roles=("angle",))
tanh = primitive("tanh", "maths.tanh({0})", lambda g, y, x: [g * (1 - y * y)])
primitive("asinh arcsinh", "maths.asinh({0})", lambda g, y, x: [g * rsqrt(x * x + 1)])
sigmoid = primitive("sigmoid expit", "maths.sigmoid({0})", lambda g, y, x: [g * y * (1 - y)])
erf = primitive("erf", "tl.erf({0})", lambda g, y, x: [g * exp(-square(x)) * (2 / math.pi**0.5)])
_pow: Entry = primitive(
    "_pow",
    "maths.power({0}, {1})",
    # As in PyTorch, a zero exponent or a zero base gives no NaN.
    lambda g, y, x, p: [
        where(equal(p, 0), 0, g * p * _pow(x, p - 1)),
        where(_both(equal(x, 0), p >= 0), 0, g * y * log(x)),
    ],
    hint="power",
    roles=("base", "exponent"),
)

# Comparisons and choices.
primitive("lt less", "{0} < {1}", boolean=True, hint="below")
primitive("le less_equal", "{0} <= {1}", boolean=True, hint="at_most")
primitive("gt greater", "{0} > {1}", boolean=True, hint="above")
primitive("ge greater_equal", "{0} >= {1}", boolean=True, hint="at_least")
equal: Entry = primitive("eq", "{0} == {1}", boolean=True, hint="equal")
unequal = primitive("ne not_equal", "{0} != {1}", boolean=True, hint="unequal")
_both: Entry = primitive("logical_and", "{0} & {1}", boolean=True, hint="both")
_either = primitive("logical_or", "{0} | {1}", boolean=True, hint="either")
_neither = primitive("logical_not", "~{0}", boolean=True, hint="opposite")
where: Entry = primitive(
    "where",
    "tl.where({0}, {1}, {2})",
    lambda g, y, test, a, b: [None, where(test, g, 0), where(test, 0, g)],
    hint="chosen",
    roles=("condition", "when_true", "when_false"),
)
minimum = primitive(
    "minimum",
    "maths.minimum({0}, {1})",
    lambda g, y, a, b: [g * _share(b, a), g * _share(a, b)],
    hint="smaller",
)
maximum = primitive(
    "maximum",
    "maths.maximum({0}, {1})",
    lambda g, y, a, b: [g * _share(a, b), g * _share(b, a)],
    hint="larger",
)
_share: Entry = primitive("_share", "maths.share_if_larger({0}, {1})", hint="share")


@operation("bool")
def truth(x: Traced) -> Traced:
    return x if x.node.op.boolean else unequal(x, 0)


@operation("isnan")
def isnan(x: Traced) -> Traced:
    return unequal(x, x)


@operation("isfinite")
def isfinite(x: Traced) -> Traced:
    return absolute(x) < math.inf


@operation("logical_and")
def logical_and(a: Traced, b: Traced) -> Traced:
    return _both(truth(a), truth(b))


@operation("logical_or")
def logical_or(a: Traced, b: Traced) -> Traced:
    return _either(truth(a), truth(b))


@operation("logical_not")
def logical_not(x: Traced) -> Traced:
    return _neither(truth(x))


@operation("pow")
def power(x: Traced, exponent: Operand) -> Traced:
    """An exponent that is a number is fixed, as the usual ones have cheaper forms."""
    if not isinstance(exponent, int | float):
        return _pow(x, exponent)
    if exponent == -0.5:
        return rsqrt(x)
    if abs(exponent) not in (0.5, *range(1, 17)):
        return _pow(x, exponent)
    if exponent < 0:
        return reciprocal(power(x, -exponent))
    if exponent == 0.5:
        return sqrt(x)
    if exponent == 1:
        return x * 1
    half = square(power(x, exponent // 2))
    return half * x if exponent % 2 else half


@operation("clamp", "clip")
def clamp(x: Traced, min: Traced | None = None, max: Traced | None = None) -> Traced:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


@operation("clamp_min")
def clamp_min(x: Traced, min: Traced) -> Traced:
    return clamp(x, min)


@operation("clamp_max")
def clamp_max(x: Traced, max: Traced) -> Traced:
    return clamp(x, None, max)


@operation("masked_fill")
def masked_fill(x: Traced, mask: Traced, value: Traced) -> Traced:
    return where(mask, value, x).but(dtype=x.dtype)


@operation("sign", "sgn")
def sign(x: Traced) -> Traced:
    return where(x > 0, 1, where(x < 0, -1, 0)).but(dtype=x.dtype)


@operation("addcmul")
def addcmul(x: Traced, a: Traced, b: Traced, *, value: Operand = 1) -> Traced:
    return x + value * a * b


@operation("lerp")
def lerp(start: Traced, end: Traced, weight: Traced) -> Traced:
    """From the nearer end, as in PyTorch, so that a weight of one gives `end` itself."""
    step = end - start
    return where(absolute(weight) < 0.5, start + weight * step, end - step * (1 - weight))


@operation("log2")
def log2(x: Traced) -> Traced:
    return log(x) * (1 / math.log(2))


@operation("log10")
def log10(x: Traced) -> Traced:
    return log(x) * (1 / math.log(10))


@operation("exp2")
def exp2(x: Traced) -> Traced:
    return _pow(2.0, x)


@operation("atanh", "arctanh")
def atanh(x: Traced) -> Traced:
    return 0.5 * (log1p(x) - log1p(-x))


@operation("sinh")
def sinh(x: Traced) -> Traced:
    """From half the argument, since `exp(x)` overflows before the result does."""
    rising, falling = expm1(0.5 * x), expm1(-0.5 * x)
    return (rising - falling) * (0.5 * (rising + falling) + 1)


@operation("cosh")
def cosh(x: Traced) -> Traced:
    difference = exp(0.5 * x) - exp(-0.5 * x)
    return 0.5 * difference * difference + 1


# Constants and casts.


def _filled(fill: float) -> Entry:
    def entry(x: Traced, *, requires_grad: bool = False) -> Traced:
        return x.but(node=lifted(fill).node)

    return entry


operation("zeros_like")(_filled(0.0))
operation("ones_like")(_filled(1.0))


@operation("full_like")
def full_like(x: Traced, fill_value: Traced) -> Traced:
    return x.but(node=detach(fill_value).node)


_scalar = primitive("_scalar", "tl.full((), {0}, tl.float32)", hint="constant")


@operation("tensor")
def scalar_tensor(data: Traced, *, device: Host | None = None) -> Traced:
    if data.node.op not in (CONSTANT, SCALAR) or not data.dtype:
        raise NoMatch("it makes a tensor of something other than one float")
    return _scalar(data).but(dtype=frozenset([torch.float32]))


@operation("to", "type", "type_as")
def cast(x: Traced, dtype: Host | torch.dtype) -> Traced:
    """A kernel computes in float32, so a cast to 16 bits rounds, and a cast to float32 is free."""
    target = dtype.dtype if isinstance(dtype, Host | Traced) else frozenset([dtype])
    if target == frozenset([torch.bool]):
        return truth(x).but()
    fixed = [member for member in target or () if type(member) is torch.dtype]
    if not (target and isinstance(dtype, Host | Traced | torch.dtype) and {*fixed} <= {*_FLOATS}):
        raise NoMatch("it moves a tensor, or casts it to something other than a 16 or 32-bit float")
    if target == x.dtype:
        return x
    value = (x * 1).node
    if torch.float32 not in target and value.op is not CONSTANT:
        value = node(ROUND, value, detail=target)
    return x.but(node=value, dtype=target)


_FLOATS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat16"}


def _cast_to(dtype: torch.dtype) -> Entry:
    def entry(x: Traced) -> Traced:
        return cast(x, dtype)

    return entry


OPERATIONS.update({method: _cast_to(dtype) for dtype, method in _FLOATS.items()})
