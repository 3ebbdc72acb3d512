"""Which values span which axes of a tile, and in which launch each reduction can be done."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from functools import cache

from ..code import in_order
from ..trace.pools import POOLS
from ..trace.reductions import FIRST, REDUCTIONS
from ..trace.values import FLAG, INPUT, SUM, Node, Primitive


def _spanning(inputs: Collection[str], until: Collection[Primitive]) -> Callable[[Node], bool]:
    @cache
    def spans(node: Node) -> bool:
        if node.op in (INPUT, FLAG):
            return node.detail in inputs
        return node.op not in until and any(map(spans, node.args))

    return spans


class NodeAxes:
    """Given the names of the tensors that have columns, and of those that have taps."""

    def __init__(self, with_columns: Collection[str], with_taps: Collection[str]) -> None:
        self.has_columns = _spanning(with_columns, REDUCTIONS)
        self.has_taps = _spanning(with_taps, POOLS)
        self._follows_a_reduction = cache(self._follows)

    def _follows(self, node: Node) -> bool:
        return node.op in REDUCTIONS or any(map(self._follows_a_reduction, node.args))

    def is_reduced(self, node: Node) -> bool:
        return self._follows_a_reduction(node) and not self.has_columns(node)


class Schedule:
    """The reductions of a kernel. Its variants, with and without optional tensors, share them."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[str, int, int], int] = {}  # by kind, pass and place among those

    def slots(self, axes: NodeAxes, results: Iterable[Node]) -> "Slots":
        return Slots(self._numbers, axes, set(in_order(results, lambda node: node.args)))

    @property
    def reductions(self) -> list[tuple[str, int]]:
        """The kind of each, and the pass that collects it."""
        return [(kind, number) for kind, number, _ in self._numbers]


class Slots:
    """One variant's use of a schedule."""

    def __init__(
        self, numbers: dict[tuple[str, int, int], int], axes: NodeAxes, needed: set[Node]
    ) -> None:
        self._numbers, self._axes, self._needed = numbers, axes, needed
        self._taken = Counter[tuple[str, int]]()
        self._passes_before = cache(self._passes)

    def take(self, node: Node) -> tuple[str, tuple[Node, ...]] | None:
        """For a reduction, the template of its call, and the operands."""
        if node not in self._needed or not (form := self._form(node)):
            return None
        function, kind, operands = form
        key = kind, self._passes_before(operands[0])
        self._taken[key] += 1
        slot = self._numbers.setdefault((*key, self._taken[key]), len(self._numbers))
        places = ", ".join(f"{{{index}}}" for index in range(len(operands)))
        return f"split_rows.{function}({places}, this_row, {slot}, PASS)", operands

    def _form(self, node: Node) -> tuple[str, str, tuple[Node, ...]] | None:
        if node.op is FIRST:
            return "first", "max", node.args
        if node.op is not SUM:
            return ("largest", "max", node.args) if node.op in REDUCTIONS else None
        # These two needn't wait for what is subtracted, so a variance or a softmax saves a pass.
        (term,) = node.args
        if term.op.name in ("square", "exp") and term.args[0].op.name == "sub":
            value, centre = term.args[0].args
            if self._axes.is_reduced(centre):
                return f"total_of_{term.op.name}s", f"{term.op.name}s", (value, centre)
        return "total", "sum", node.args

    def _passes(self, node: Node) -> int:
        """How many have to be over before a program knows this value."""
        form = self._form(node)
        operands = form[2] if form else node.args
        waits = list(map(self._passes_before, operands))
        return max([waits[0] + 1, *waits[1:]] if form else waits, default=0)
