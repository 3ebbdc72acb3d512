"""The lines of a kernel that say which elements a program takes, and load and store them."""

from collections.abc import Sequence
from math import prod

from ..code import tidied
from ..program import Program
from ..spans import Port, Span
from ..trace.values import FLAG


class Addressing:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.row, self.col = program.row, program.col
        self.in_passes = program.may_split_rows
        self.splits_rows = bool(self.col) and (self.in_passes or not program.reduces)
        # With few elements for each address, 64-bit arithmetic would take most of the time.
        is_costly = self.in_passes or program.is_crossed
        self.index = (
            "INDEX" if is_costly and not (program.pooled or program.strided) else "tl.int64"
        )
        self.width = "WIDTH" if program.has_fixed_width else "width"
        self.block = "BLOCK_ROWS" if self.col else "BLOCK"

    def partial_sums(self, port: Port) -> list[tuple[str, str]]:
        """The indices, with their counts, that tell apart the programs which share a gradient."""
        found = [("split", "splits")] * (not self._has(port, self.row))
        found += [(s.index, s.size) for s in self.program.fixed if not self._has(port, s)]
        lacks_columns = self.splits_rows and not self._has(port, self.col)
        return found + [("col_block", "col_blocks")] * lacks_columns

    @property
    def _grid(self) -> list[Span]:
        """The spans that programs divide, outermost first. Neighbours get neighbouring memory."""
        return [s for s in self.program.spans if s is not self.col or self.splits_rows]

    def _position(self, loops: bool = False) -> list[str]:
        """Where this program is in the grid. Past 2^31 elements, offsets need 64 bits."""
        names = {span: (span.index, span.size) for span in self.program.fixed}
        names[self.row] = ("split", "splits") if loops else (self._row_block, "row_blocks")
        (outermost, _), *steps = (names.get(s, ("col_block", "col_blocks")) for s in self._grid)
        counts = {"row_blocks": f"tl.cdiv({self.row.size}, {self.block})"}
        counts |= {} if self.in_passes else {"col_blocks": f"tl.cdiv({self.width}, BLOCK_COLS)"}
        lines = [f"{size} = {counts[size]}" for _, size in steps if size in counts]
        lines.append(f"{outermost} = tl.program_id(0).to({self.index})")
        for index, size in reversed(steps):
            lines.append(f"{outermost}, {index} = {outermost} // {size}, {outermost} % {size}")
        start = "col_block * BLOCK_COLS + " * self.splits_rows
        columns = [
            f"col = {start}tl.arange(0, BLOCK_COLS)[None, :]",
            f"in_row = col < {self.width}",
        ]
        taps = prod(self.program.window)
        window = [
            f"tap = tl.arange(0, {1 << (taps - 1).bit_length()})[:, None, None]",
            f"in_window = tap < {taps}",
        ]
        count = [f"count = 1.0 * row_repeats * {self.width}"] * self.in_passes
        return lines + columns * bool(self.col) + window * bool(self.program.pooled) + count

    @property
    def _row_block(self) -> str:
        return "program" if self._grid[0] is self.row else "row_block"

    def _tile(self, start: str = "") -> list[str]:
        program, start = self.program, start or f"{self._row_block} * {self.block}"
        if not self.col:
            return [f"index = {start} + tl.arange(0, BLOCK)", "mask = index < count"]
        indices = self._indices(program.main)
        crossed = [
            f"{port.name}_offset = {self._offset(self._indices(port))}" for port in self._crossed
        ]
        cut = sum(span.axes < program.last_dim[:1] for span in program.spans)
        return [
            f"row = {start} + tl.arange(0, BLOCK_ROWS)[:, None]",
            *self._windows(),
            f"offset = {self._offset(indices)}",
            *crossed,
            *(
                f"{name}_offset = {tidied(f'({self._offset(indices[:cut])}) * {name}_stride')}"
                f" + {self._offset(indices[cut:])}"
                for name in program.strided
            ),
            "mask = (row < rows) & in_row",
            *self._shared_row(),
        ]

    @property
    def _crossed(self) -> list[Port]:
        """The results that have the main input's spans in another order."""
        main = self._indices(self.program.main)
        found = [p for p in self.program.outputs if sorted(self._indices(p)) == sorted(main)]
        return [port for port in found if self._indices(port) != main]

    def _windows(self) -> list[str]:
        """Where each tap of each window is, among the positions that aren't pooled yet."""
        program = self.program
        if not program.pooled:
            return []
        (span,) = (span for span in program.spans if span.axes == program.pooled)
        rank = len(program.pooled)
        *_, height, length = ["1", *(f"unpooled_{index}" for index in range(rank))]
        step = [self._size(s) for s in program.spans if s.axes > span.axes]
        steps = [" * ".join(s) or "1" for s in ([height, length, *step], [length, *step], step)]
        return [
            f"unpooled = pool_windows.corners({span.index}, {height}, {length}, {self._window})",
            f"tap_strides = {', '.join(['0'] * (3 - rank) + steps[-rank:])}",
        ]

    @property
    def _window(self) -> tuple[int, ...]:
        return (1, 1, *self.program.window)[-3:]

    def _shared_row(self) -> list[str]:
        """Rows are numbered so that those which are reduced together are neighbours."""
        if not self.in_passes:
            return []
        reduced = self.program.reduced
        spans = [span for span in self.program.spans if span is not self.col]
        spans.sort(key=lambda s: [axis in reduced for axis in (*s.axes[-1:], *s.axes[:1])])
        number = self._offset([(span.index, span.size) for span in spans])
        place = f"{number}, row < rows, in_row, col_block, row_repeats, row_parts, {self.width}"
        return [f"this_row = split_rows.locate(scratch_ptr, {place}, PASS)"]

    def _has(self, port: Port, span: Span | None) -> bool:
        return span in self.program.spans_of(port)

    def _size(self, span: Span) -> str:
        return self.width if span is self.col else span.size

    def _indices(self, port: Port) -> list[tuple[str, str]]:
        pooled = self.program.pooled
        volume = " * ".join(f"unpooled_{index}" for index in range(len(pooled)))
        return [
            ("unpooled", volume)
            if self.program.is_tapped(port) and span.axes == pooled
            else (span.index, self._size(span))
            for span in self.program.spans_of(port)
        ]

    def _offset(self, indices: Sequence[tuple[str, str]]) -> str:
        offset = indices[0][0]
        for index, size in indices[1:]:
            offset = f"({offset}) * {size} + {index}"
        return tidied(offset)

    def _access(self, port: Port, gradient: bool = False) -> tuple[str, str]:
        """The pointers to this program's elements of a tensor or its gradient, and their mask."""
        pointer = f"{'d_' * gradient}{port.name}_ptr"
        indices = self._indices(port)
        if gradient and port in self.program.inputs:
            indices = self.partial_sums(port) + indices
        if port in self._crossed or (port.name in self.program.strided and not gradient):
            pointer += f" + {port.name}_offset"
        elif self.col and indices == self._indices(self.program.main):
            pointer += " + offset"
        elif indices:
            pointer += f" + {self._offset(indices)}"
        rows, columns = self._has(port, self.row), self._has(port, self.col)
        if port in self.program.outputs and not (rows or gradient):  # each row has the same value
            return f"{pointer} + 0 * row", "row < rows"
        if rows and (columns or not self.col):
            return pointer, "mask"
        return pointer, "row < rows" if rows else "in_row" if columns else ""

    def _load(self, port: Port, gradient: bool = False) -> str:
        pointer, mask = self._access(port, gradient)
        load = f"tl.load({pointer}, {mask}, other=0)" if mask else f"tl.load({pointer})"
        if self.program.is_tapped(port):
            load = f"pool_windows.load({pointer}, mask, tap_strides, {self._window})"
        converted = f"{load} != 0" if port.node.op is FLAG else f"{load}.to(tl.float32)"
        return f"{'d_' * gradient}{port.name} = {converted}"

    def _store(self, port: Port, value: str, gradient: bool = False) -> str:
        pointer, mask = self._access(port, gradient)
        if self.program.is_tapped(port):
            window = f"tap_strides, {self._window}, in_window"
            return f"pool_windows.store({pointer}, {value}, mask, {window})"
        return f"tl.store({', '.join(filter(None, [pointer, value, mask]))})"
