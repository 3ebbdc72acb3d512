"""Reverse-mode differentiation of a traced graph, by the derivatives in the table of operations."""

from collections.abc import Callable, Collection, Sequence

from .code import in_order
from .trace.reductions import REDUCTIONS, row_mean
from .trace.values import SUM, Node, Traced, lifted, node


def differentiate(
    seeds: Sequence[tuple[Node, Node, bool]],
    wanted: Collection[Node],
    has_columns: Callable[[Node], bool],
) -> dict[Node, Node]:
    """The gradient of each of `wanted`, and of every node on the way to them.

    A seed is a result, its gradient, and whether that spans the columns. Where a value with no
    columns was broadcast along them, its gradient is summed along them here. The sum over rows, for
    a parameter, is left to the kernel.
    """
    order = in_order([result for result, _, _ in seeds], lambda item: item.args)
    active = set(wanted)
    for item in order:
        if item.op.gradients and active.intersection(item.args):
            active.add(item)
    found: dict[Node, Traced] = {}

    def add(target: Node, gradient: Traced | None, spans_columns: bool) -> None:
        if gradient is None or target not in active:
            return
        if spans_columns and not has_columns(target):
            negated = gradient.node.op.name == "neg"
            gradient = Traced(node(SUM, (-gradient if negated else gradient).node))
            gradient = -gradient if negated else gradient
        found[target] = found[target] + gradient if target in found else gradient

    for result, gradient, spans_columns in seeds:
        add(result, Traced(gradient), spans_columns)
    for item in reversed(order):
        if item not in found or not item.op.gradients:
            continue
        if (norm := _as_norm(item, active)) and has_columns(norm[0]):
            # The chain rule would cube `rstd`, which overflows long before the forward does.
            g, y, (x, rstd) = found[item], Traced(item), norm
            mean = row_mean((g * y).node)
            add(x, Traced(rstd) * (g - y * mean), True)
        else:
            gradients = item.op.gradients(found[item], Traced(item), *map(Traced, item.args))
            for argument, part in zip(item.args, gradients, strict=True):
                add(argument, part, has_columns(item) or item.op in REDUCTIONS)
    return {item: found.get(item, lifted(0.0)).node for item in [*found, *wanted]}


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
