"""Reverse-mode differentiation of a traced graph, by the derivatives in the table of operations."""

from collections.abc import Callable, Collection, Sequence

from .code import in_order
from .trace.pools import POOLS
from .trace.reductions import REDUCTIONS, row_mean
from .trace.values import SUM, WINDOW_SUM, Node, Primitive, Traced, lifted, node

# A gradient that is summed already, in a form that the kernel's own sum leaves as it is.
_ONCE = Primitive("once", "split_rows.only_once({0}, this_row)", hint="term")


def differentiate(
    seeds: Sequence[tuple[Node, Node, bool]],
    wanted: Collection[Node],
    has_columns: Callable[[Node], bool],
    has_taps: Callable[[Node], bool] = lambda _: False,
) -> dict[Node, Node]:
    """The gradient of each of `wanted`, and of every node on the way to them.

    A seed is a result, its gradient, and whether that spans the columns. Where a value was
    broadcast along the columns or a window's taps, its gradient is summed along them here. Any
    other sum is left to the kernel. So is that along the columns, for a node that `has_columns`.
    """
    order = in_order([result for result, _, _ in seeds], lambda item: item.args)
    active = set(wanted)
    for item in order:
        if item.op.gradients and active.intersection(item.args):
            active.add(item)
    found: dict[Node, Traced] = {}

    def add(target: Node, gradient: Traced | None, spans_columns: bool, taps: bool = False) -> None:
        if gradient is None or target not in active:
            return
        if taps and not has_taps(target):
            gradient = _summed(WINDOW_SUM, gradient)
        if spans_columns != has_columns(target):
            gradient = (
                _summed(SUM, gradient) if spans_columns else Traced(node(_ONCE, gradient.node))
            )
        found[target] = found[target] + gradient if target in found else gradient

    for result, gradient, spans_columns in seeds:
        add(result, Traced(gradient), spans_columns)
    for item in reversed(order):
        if item not in found or not item.op.gradients:
            continue
        if (norm := _as_norm(item, active)) and has_columns(norm[0]):
            # The chain rule would cube `rstd`, which overflows long before the forward does.
            g, y, (x, rstd) = found[item], Traced(item), norm
            projected = y * row_mean((g * y).node)
            if is_centred(x):  # so neither mean has to wait for the other
                x, g = x.args[0], g - row_mean(g.node)
            add(x, Traced(rstd) * (g - projected), True)
        else:
            gradients = item.op.gradients(found[item], Traced(item), *map(Traced, item.args))
            spans = has_columns(item) or item.op in REDUCTIONS, has_taps(item) or item.op in POOLS
            for argument, part in zip(item.args, gradients, strict=True):
                add(argument, part, *spans)
    return {item: found.get(item, lifted(0.0)).node for item in [*found, *wanted]}


def _summed(op: Primitive, gradient: Traced) -> Traced:
    if gradient.node.op.name == "neg":
        return -_summed(op, -gradient)
    return Traced(node(op, gradient.node))


def is_centred(value: Node) -> bool:
    return value.op.name == "sub" and value.args[1] is row_mean(value.args[0]).node


def _as_norm(item: Node, active: Collection[Node]) -> tuple[Node, Node] | None:
    """`x` and `rstd`, if this is `x * rstd` for `rstd = rsqrt(mean(x²) + eps)` and a fixed eps."""
    if item.op.name != "mul":
        return None
    for x, rstd in (item.args, item.args[::-1]):
        if rstd.op.name == "rsqrt" and rstd.args[0].op.name == "add":
            variance = row_mean((Traced(x) * Traced(x)).node)
            others = [term for term in rstd.args[0].args if term is not variance.node]
            if len(others) == 1 and others[0] not in active:
                return x, rstd
    return None
