"""The shapes that a traced kernel takes, and its sizes, as code for its op."""

from collections.abc import Sequence

import torch

from ..plan.probing import NoMatch
from .code import tidied
from .spans import Arrangement, Port, Run, Span
from .trace.recording import Recording, on_host
from .trace.values import AUTOCAST, Traced


class Program(Arrangement):
    def __init__(self, recording: Recording, results: Sequence[Traced]) -> None:
        super().__init__(recording, results)
        self._sizes: list[str] = []  # of each axis
        self.conditions = self._contract()

    def _contract(self) -> list[str]:
        """The tests on the arguments' shapes under which the kernel is right."""
        x, dims = self.main.name, self.main.dims or ()
        conditions = []
        for place, dim in enumerate(dims, -len(dims)):
            whole = f"{x}.shape[{place}]"
            stated = [list(dict.fromkeys(map(on_host, self._axes[a].stated))) for a in dim]
            conditions += [f"{own[0]} == {other}" for own in stated for other in own[1:]]
            known = " * ".join(f"({own[0]})" for own in stated if own)
            if stated.count([]) > 1:
                raise NoMatch("it splits a dimension by the sizes of another tensor")
            if all(stated):
                conditions.append(f"{whole} == {known or 1}")
            elif self.taps.intersection(dim):
                conditions.append(f"{whole} >= {known}")
            elif known:
                conditions.append(f"{whole} % ({known}) == 0")
            rest = f"{whole} // ({known})" if known else whole
            self._sizes += [tidied(own[0] if own else rest) for own in stated]
        for port in self.inputs:
            if port.dims is not None and port is not self.main:
                conditions.append(f"{port.name}.shape == {self.shape_of(port)}")
        return list(map(tidied, conditions))

    def shape_of(self, port: Port) -> str:
        """From the main input's shape, counting from the end, so that it holds for any rank."""
        x, main, dims = self.main.name, self.main.dims or (), port.dims or ()
        if dims == main:
            return f"{x}.shape"
        if dims and dims == main[-len(dims) :]:
            return f"{x}.shape[{-len(dims)}:]"
        shared = next((i for i, d in enumerate(dims) if main[i : i + 1] != (d,)), len(dims))
        items = [f"*{x}.shape[:{shared - len(main) or ''}]"] if shared else []
        for dim in dims[shared:]:
            is_whole = dim and dim in main
            items.append(
                f"{x}.shape[{main.index(dim) - len(main)}]" if is_whole else self._product(dim)
            )
        return tidied(f"({''.join(f'{item}, ' for item in items)})")

    def _product(self, axes: tuple[int, ...]) -> str:
        return " * ".join(f"({self._sizes[axis]})" for axis in axes) or "1"

    def size_of(self, span: Span) -> str:
        return tidied(self._product(span.axes))

    @property
    def reduced_size(self) -> str:
        return tidied(self._product(tuple(sorted(self.reduced))))

    @property
    def pooled_dims(self) -> list[int]:
        """The main input's, counted from its end."""
        dims = self.main.dims or ()
        return [place for place, dim in enumerate(dims, -len(dims)) if self.taps.intersection(dim)]

    def size_assignments(self) -> list[str]:
        """The first span takes whatever the others leave, as it covers any leading dimensions."""
        x = self.main.name
        first = next((s for s in self.spans if s.axes and s.axes != self.pooled), None)
        others = [span for span in self.spans if span is not first]
        lines = [f"{span.size} = {self.size_of(span)}" for span in others]
        if self.pooled:
            lines.append(
                f"unpooled_sizes = {''.join(f'{x}.shape[{d}], ' for d in self.pooled_dims)}"
            )
        sizes = [
            "math.prod(unpooled_sizes)" if s.axes == self.pooled else s.size
            for s in others
            if s.axes
        ]
        total = f"{x}.numel()" + (f" // ({' * '.join(sizes)})" if sizes else "")
        lines += [f"{first.size} = {tidied(total)}"] if first else []
        return lines + [f"row_repeats = {self._repeats}"] * (self._repeats != "1")

    @property
    def _repeats(self) -> str:
        """How many rows are reduced together."""
        factors = []
        for span in self.spans:
            if span is not self.col and (own := tuple(a for a in span.axes if a in self.reduced)):
                factors.append(span.size if own == span.axes else self._product(own))
        return tidied(" * ".join(factors) or "1")

    @property
    def reduces_rows_together(self) -> bool:
        return self._repeats != "1"

    @property
    def stated_axes(self) -> set[int]:
        """Those whose size a reshape gives."""
        return {number for number, axis in enumerate(self._axes) if axis.stated}

    @property
    def _leading(self) -> Run:
        return next(span.axes for span in self.spans if span.axes)

    @property
    def least_rank(self) -> int:
        first = set(self._leading)
        dims = self.main.dims or ()
        leading = next((i for i, d in enumerate(dims) if not d or not set(d) <= first), len(dims))
        shared = [len(port.dims or ()) for port in self.inputs if 0 not in port.axes]
        return max(1, len(dims) - leading, *shared)

    def shapes_at_other_ranks(self) -> list[dict[str, tuple[int, ...]]]:
        """The examples with one more leading dimension, and one fewer, by their sources."""
        lead = (self.main.dims or ())[:1]
        shapes = {
            self.recording.leaves[port.name].source: tuple(self.example(port).shape)
            for port in self.inputs
            if port.dims and port.dims[:1] == lead != ((),)
        }
        more = {source: (3, *shape) for source, shape in shapes.items()}
        fewer = {source: shape[1:] for source, shape in shapes.items()}
        can_drop = len(self._leading) > 1 and len(self.main.dims or ()) > self.least_rank
        return [more, fewer][: 1 + can_drop] if shapes else []

    def widened_by_autocast(self) -> list[str]:
        """Inputs to cast to float32 under autocast, so that the results get the stock dtype."""
        chosen: dict[str, None] = {}
        for dtype in (port.dtype for port in self.outputs):
            if AUTOCAST in dtype and torch.float32 not in dtype:
                # Weights come last, and under autocast they are usually float32 already.
                chosen[[port.name for port in self.inputs if port.name in dtype][-1]] = None
        return list(chosen)
