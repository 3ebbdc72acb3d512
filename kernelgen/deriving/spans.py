"""A trace as one kernel: its tensors, and which of their axes are a tile's rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import prod

import torch
from torch import nn

from ..plan.probing import NoMatch
from ..templates.package._support.guards import row_stride
from .code import fresh_name, in_order
from .trace.axes import Dim, leaves
from .trace.pools import POOLS
from .trace.recording import Recording
from .trace.reductions import REDUCTIONS
from .trace.values import FLAG, INPUT, INTEGER, PYTHON_FLOAT, DType, Node, Traced

# Axes are numbered in the memory order of the main input, which has all of them.
Dims = tuple[tuple[int, ...], ...]
Run = tuple[int, ...]  # neighbouring axes

WIDEST_ROW = 32768  # that a program can hold in its registers


@dataclass(frozen=True)
class Port:
    """A tensor that the kernel reads or writes. Its rows are dense."""

    name: str
    dims: Dims | None  # None for an input whose elements aren't read
    node: Node
    dtype: DType

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for dim in self.dims or () for axis in dim)


@dataclass(frozen=True)
class Span:
    """Neighbouring axes that every tensor has together or not at all, so one index covers them."""

    axes: Run  # none for the one row of a tensor that is reduced as a whole
    index: str  # the kernel's name for a position in it
    size: str  # and for its length


class Arrangement:
    """Programs take tiles of rows and columns. Along any other span, each has one position."""

    def __init__(self, recording: Recording, results: Sequence[Traced]) -> None:
        self.recording = recording
        tensors = recording.tensors
        if clash := {f"d_{name}" for name in tensors} & recording.leaves.keys():
            raise NoMatch(f"`{min(clash)}` is the name that a kernel gives to a gradient")
        nodes = in_order([result.node for result in results], lambda node: node.args)
        read = {node.detail for node in nodes if node.op in (INPUT, FLAG)}
        shaped = [*(tensors[name] for name in read), *results]
        everything = {axis for tensor in shaped for axis in leaves(*tensor.dims)}
        whole = [n for n, t in tensors.items() if everything == set(leaves(*t.dims))]
        if not everything or not whole:
            raise NoMatch("its results aren't all computed along the dimensions of one input")
        main = max(whole, key=lambda n: (n not in recording.optional, len(tensors[n].dims)))
        self._axes = leaves(*tensors[main].dims)

        self.inputs = [
            Port(name, self._numbered(t.dims), t.node, t.dtype)
            if name in read or name == main
            else Port(name, None, t.node, t.dtype)
            for name, t in tensors.items()
        ]
        self.main = next(port for port in self.inputs if port.name == main)
        self.outputs: list[Port] = []
        for result in results:
            if not result.dtype or result.dtype & {INTEGER, PYTHON_FLOAT}:
                raise NoMatch("one of its results isn't a floating-point tensor")
            name = recording.names.get(result.node, "") if len(results) > 1 else ""
            name = fresh_name([name, "output"], [p.name for p in (*self.inputs, *self.outputs)])
            self.outputs.append(Port(name, self._numbered(result.dims), result.node, result.dtype))

        reduced = {self._numbered((dim,))[0] for result in results for dim in result.reduced}
        if len({frozenset(axes) for axes in reduced}) > 1:
            raise NoMatch("it reduces along several different dimensions")
        self.reduced = along = {axis for axes in reduced for axis in axes}
        self.reduces = bool(along)
        self.pooled = tuple(number for number, axis in enumerate(self._axes) if axis.taps)
        self.taps = {number + 1 for number in self.pooled}
        self._require_plain_windows(nodes)
        self.last_dim = (self.main.dims or ((),))[-1]
        # Inputs that are slices of wider rows in the example. The kernel reads them in place.
        self.strided = [
            port.name
            for port in self.inputs
            if port.dims == self.main.dims and _is_slice(self.example(port))
            if self.last_dim and self.last_dim[0] and along <= set(self.last_dim) and not self.taps
            if not {f"{port.name}_stride", f"{port.name}_offset"} & recording.leaves.keys()
        ]
        self._arrange()

    def _numbered(self, dims: tuple[Dim, ...]) -> Dims:
        found = leaves(*dims)
        if len(set(found)) < len(found) or not set(found) <= set(self._axes):
            raise NoMatch("it pairs each element with several others, as an outer product does")
        return tuple(tuple(map(self._axes.index, leaves(dim))) for dim in dims)

    def _require_plain_windows(self, nodes: Sequence[Node]) -> None:
        """Only elementwise steps may come before a pooling."""
        if not self.taps:
            return
        tapped = [port for port in (*self.inputs, *self.outputs) if self.is_tapped(port)]
        if len({node.detail for node in nodes if node.op in POOLS}) != 1:
            raise NoMatch("it pools in several ways")
        if self.taps & self.reduced or any(port in self.outputs for port in tapped):
            raise NoMatch("it needs the elements that it pools for something else too")
        before = {port.node for port in tapped}
        for node in nodes:
            if before.intersection(node.args) and node.op not in POOLS:
                before.add(node)
        is_whole = all((axis, axis + 1) in (self.main.dims or ()) for axis in self.pooled)
        if not is_whole or any(port.dims != self.main.dims for port in tapped):
            raise NoMatch("it pools a tensor that it has broadcast or reshaped")
        if any(node.op in REDUCTIONS for node in before):
            raise NoMatch("it needs the elements that it pools for something else too")

    def is_tapped(self, port: Port) -> bool:
        """Whether it is read before a pooling."""
        return bool(self.taps.intersection(port.axes))

    @cached_property
    def _orders(self) -> list[Run]:
        """The axes of each tensor that is read or written, in the order of its memory."""
        ports = [port for port in (*self.inputs, *self.outputs) if port.dims is not None]
        return [tuple(axis for axis in port.axes if axis not in self.taps) for port in ports]

    def _can_join(self, a: int, b: int) -> bool:
        if (self.strided and b == self.last_dim[0]) or (a in self.pooled) != (b in self.pooled):
            return False
        return all((a, b) in pairwise(axes) or not {a, b} & set(axes) for axes in self._orders)

    def _runs(self) -> tuple[list[Run], Run]:
        """The axes that share an index, and those of the columns. There may be none of these."""
        runs: list[Run] = []
        for axis in (axis for axis in range(len(self._axes)) if axis not in self.taps):
            last = runs[-1][-1] if runs else -1
            alike = runs and (last in self.reduced) == (axis in self.reduced)
            runs.append((*runs.pop(), axis) if alike and self._can_join(last, axis) else (axis,))
        if self.pooled and self.pooled not in runs:
            raise NoMatch("it treats the dimensions that it pools in different ways")
        reduced = [run for run in runs if run[0] in self.reduced]
        if not reduced:
            return runs, runs[-1] if runs[1:] or self.pooled else ()
        columns = max(reversed(reduced), key=lambda run: not self._is_part_of_a_dim(run))
        # A group's channels are reduced and the groups aren't, but one index counts all channels.
        for index, (a, b) in enumerate(pairwise(runs)):
            if b in reduced and b != columns and a not in reduced and self._can_join(a[-1], b[0]):
                return [*runs[:index], a + b, *runs[index + 2 :]], columns
        return runs, columns

    def _arrange(self) -> None:
        for port in self.outputs:
            lacked = set(range(len(self._axes))) - self.taps - set(port.axes)
            if lacked and lacked != self.reduced:
                raise NoMatch("its results have different shapes")
        runs, columns = self._runs()
        others = [run for run in runs if run != columns]
        # A tile has to cover the main input's last axis. If the columns do, it covers the span that
        # the parameters lack, so that a program can sum their gradients.
        holders = {run: sum(run[0] in axes for axes in self._orders) for run in reversed(others)}
        rows = runs[-1] if runs[-1] in others else min(holders, key=holders.__getitem__, default=())
        self.row = Span(rows, "row", "rows") if columns else Span(rows, "index", "count")
        self.col = Span(columns, "col", "width") if columns else None
        self.fixed: list[Span] = []
        for run in others:
            if run != rows:
                kind = "channel" if run[0] else "batch"
                kind = "group" if self._is_part_of_a_dim(run) else kind
                index = fresh_name([kind], [span.index for span in self.fixed])
                size = index.replace(kind, "batches" if kind == "batch" else f"{kind}s")
                self.fixed.append(Span(run, index, size))

    def _is_part_of_a_dim(self, run: Run) -> bool:
        return any(set(run) < set(dim) - self.taps for dim in self.main.dims or ())

    @cached_property
    def spans(self) -> list[Span]:
        found = [self.row, *filter(None, [self.col]), *self.fixed]
        return sorted(found, key=lambda span: span.axes)

    def spans_of(self, port: Port) -> list[Span]:
        """In the order of the tensor's memory."""
        own = [span for span in self.spans if not span.axes or span.axes[0] in port.axes]
        return sorted(own, key=lambda span: [port.axes.index(axis) for axis in span.axes])

    @property
    def is_crossed(self) -> bool:
        """Whether a tensor has a tile's rows side by side in memory, in place of its columns."""
        ends = [self.spans_of(port)[-2:] for port in (*self.inputs, *self.outputs)]
        return any(len(end) == 2 and end[1] is self.row for end in ends) and bool(self.col)

    @cached_property
    def may_split_rows(self) -> bool:
        """Whether several programs may share what is reduced, and so need a launch for each step.

        Otherwise a row is as wide as a weight, fits in one program, and the kernel is simpler.
        """
        if not (self.reduces and self.col):
            return False
        is_one_row = self.reduced == set(self.col.axes) and self.col is self.spans[-1]
        width = prod(self._axes[axis].size for axis in self.col.axes)
        is_plain = is_one_row and self.row.axes and not (self.taps or self.is_crossed)
        return not (is_plain and self.has_fixed_width and width <= WIDEST_ROW)

    @property
    def window(self) -> tuple[int, ...]:
        return tuple(self._axes[tap].size for tap in sorted(self.taps))

    def example(self, port: Port) -> torch.Tensor:
        return self.recording.leaves[port.name].example

    @property
    def differentiable(self) -> list[Port]:
        return [
            port
            for port in self.inputs
            if port.dims is not None
            and self.example(port).is_floating_point()
            and not isinstance(self.example(port), nn.Buffer)
        ]

    @property
    def has_fixed_width(self) -> bool:
        """Whether a weight spans the columns. If so, a model has few widths to compile for."""
        weights = [p for p in self.inputs if isinstance(self.example(p), nn.Parameter | nn.Buffer)]
        return any(self.col in self.spans_of(port) for port in weights)


def _is_slice(example: torch.Tensor) -> bool:
    return not example.is_contiguous() and row_stride(example) > 0
