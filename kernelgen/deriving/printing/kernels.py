"""The bodies and signatures of an op's two Triton kernels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..code import Expr, augmented, branched, in_order, listing, split_invariant, tidied
from ..gradients import differentiate, is_centred
from ..program import Port, Program, Span
from ..trace.recording import RESERVED
from ..trace.values import FLAG, INPUT, ROUND, Node, node
from .passes import NodeAxes, Schedule
from .triton import Expressions, Scalars

Variants = Mapping[frozenset[str], Program]  # by the optional tensors that are None in each


@dataclass(frozen=True)
class Kernel:
    pointers: list[str]
    integers: dict[str, str]  # each with the launcher's expression for it
    unspecialized: list[str]
    scalars: dict[str, str]  # the same
    constants: list[str]
    body: list[str]
    reductions: list[tuple[str, int]]  # for a kernel that may take several passes


class KernelPrinter:
    def __init__(self, variants: Variants) -> None:
        self.variants = variants
        self.program = program = variants[frozenset()]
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
        self.ports = {port.name: port for port in (*program.inputs, *program.outputs)}
        # Gradients that a program adds up over its rows, in a loop.
        self.summed = [p for p in program.differentiable if not self._has(p, self.row)]

    def forward(self) -> Kernel:
        scalars, schedule = Scalars(self.program.recording.leaves), Schedule()
        bodies = {k: self._forward_body(v, scalars, schedule) for k, v in self.variants.items()}
        body = ["take_turn(OVERLAP)", *self._position(), *self._tile(), "", *self._merged(bodies)]
        pointers = [f"{name}_ptr" for name in self.ports]
        return self._kernel(pointers, scalars, schedule, body, "OVERLAP")

    def backward(self) -> Kernel:
        program, scalars, schedule = (
            self.program,
            Scalars(self.program.recording.leaves),
            Schedule(),
        )
        parts = {k: self._backward_body(v, k, scalars, schedule) for k, v in self.variants.items()}
        before, each, after = (self._merged({k: p[i] for k, p in parts.items()}) for i in range(3))
        pointers = [
            *(f"d_{port.name}_ptr" for port in program.outputs),
            *(f"{port.name}_ptr" for port in program.inputs),
            *(f"d_{port.name}_ptr" for port in program.differentiable),
        ]
        if not self.summed:
            body = ["take_turn(OVERLAP)", *self._position(), *self._tile(), "", *before, *each]
            return self._kernel(pointers, scalars, schedule, body, "OVERLAP")
        steps = f"split * {self.block}, {self.row.size}, splits * {self.block}"
        body = [
            *self._position(loops=True),
            *before,
            "",
            f"for start in tl.range({steps}, num_stages=STAGES):",
            *(f"    {line}" for line in (*self._tile("start"), *each)),
            "",
            *after,
        ]
        return self._kernel(pointers, scalars, schedule, body, "STAGES")

    @property
    def options(self) -> list[str]:
        """Those of the `Tiling` that launches either kernel."""
        program = self.program
        wanted = {
            "whole_rows=True": program.reduces and not self.in_passes,
            "crossed=True": program.is_crossed,
            f"taps={prod(program.window)}": program.pooled,
            "fma=False": self._needs_rounded_products,
        }
        return [option for option, applies in wanted.items() if applies]

    @property
    def ends_reduced(self) -> bool:
        """Whether no result has columns, so that the last pass needs only one program for a row."""
        return not any(self._has(port, self.col) for port in self.program.outputs)

    @property
    def loads_a_step(self) -> int:
        """The tiles that the backward kernel reads in each step of its loop, at most."""
        return sum(self._has(port, self.row) for port in self.ports.values())

    @property
    def _needs_rounded_products(self) -> bool:
        """Whether a fused multiply-add would give another result than PyTorch's two steps.

        Or than the kernel's own: a maximum is found again by equality, maybe in another launch.
        """
        results = [port.node for variant in self.variants.values() for port in variant.outputs]
        steps = in_order(results, lambda step: step.args)
        graded = in_order(results, lambda step: step.args if step.op.gradients else ())
        maxima = ("window_max", *["max"] * self.in_passes)
        return any(step.op.name in maxima for step in graded) or any(
            _centres_a_product(step) or _adds_in_16_bits(step) for step in steps
        )

    def partial_sums(self, port: Port) -> list[tuple[str, str]]:
        """The indices, with their counts, that tell apart the programs which share a gradient."""
        found = [("split", "splits")] * (not self._has(port, self.row))
        found += [(s.index, s.size) for s in self.program.fixed if not self._has(port, s)]
        lacks_columns = self.splits_rows and not self._has(port, self.col)
        return found + [("col_block", "col_blocks")] * lacks_columns

    def _kernel(
        self, pointers: list[str], scalars: Scalars, schedule: Schedule, body: list[str], last: str
    ) -> Kernel:
        program = self.program
        spans = [s for s in reversed(program.spans) if self._size(s) != "WIDTH"]
        integers = {f"{name}_stride": f"row_stride({name})" for name in program.strided}
        integers |= {f"unpooled_{i}": f"unpooled_sizes[{i}]" for i in range(len(program.pooled))}
        integers |= {span.size: span.size for span in spans}
        integers |= {"splits": "grid.splits"} if last == "STAGES" else {}
        # Only sizes that affect the alignment of a row's start are worth compiling for.
        inner = [program.spans[-1], self.col, *[self.row] * program.is_crossed]
        outer = [span.size for span in spans if span not in inner]
        constants = [name for name in (self.width, self.index) if name.isupper()] + [self.block]
        for name in ("this_row", "count") * self.in_passes:  # a gradient may need no reduction
            uses = [line for line in body if re.search(rf"\b{name}\b", line)]
            body = [line for line in body if [line] != uses]
        return Kernel(
            pointers,
            integers,
            [name for name in integers if name in (*outer, "splits")],
            {name: text for text, name in scalars.names.items()},
            [*constants, *["BLOCK_COLS"] * bool(self.col), *["PASS"] * self.in_passes, last],
            body,
            schedule.reductions,
        )

    def _merged(self, variants: Mapping[frozenset[str], list[str]]) -> list[str]:
        return branched(variants, "{}_ptr is {}")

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

    @cached_property
    def _axes(self) -> NodeAxes:
        program = self.program
        along = program.reduced or set(self.col.axes if self.col else ())
        columns = [port.name for port in program.inputs if along.intersection(port.axes)]
        columns += [f"d_{port.name}" for port in program.outputs if self._has(port, self.col)]
        return NodeAxes(columns, [port.name for port in program.inputs if program.is_tapped(port)])

    def _expressions(
        self, variant: Program, scalars: Scalars, schedule: Schedule, results: list[Node]
    ) -> Expressions:
        slots = schedule.slots(self._axes, results) if self.in_passes else None
        width = "count" if self.in_passes else self.width
        return Expressions(variant.recording, scalars, slots=slots, rounds=True, width=width)

    def _when_known(self, stores: list[str]) -> list[str]:
        """An earlier pass stores nothing, so the compiler drops all that follows its reductions."""
        is_plain = not (self.in_passes and stores)
        return stores if is_plain else ["if PASS.is_last:", *(f"    {line}" for line in stores)]

    def _reserved(self, scalars: Scalars) -> set[str]:
        spans = [name for span in self.program.spans for name in (span.index, span.size)]
        strides = [f"{n}_{kind}" for n in self.program.strided for kind in ("stride", "offset")]
        strides += [f"{port.name}_offset" for port in self._crossed]
        pointers = [f"{prefix}{name}_ptr" for name in self.ports for prefix in ("", "d_")]
        spans += [f"unpooled_{index}" for index in range(len(self.program.pooled))]
        return {*RESERVED, *spans, *strides, *pointers, *scalars.names.values()} - {"output"}

    def _read(self, results: Sequence[Expr]) -> set[str]:
        return {expr.template for expr in in_order(results, Expr.used) if not expr.args}

    def _loaded(self, results: Sequence[Expr]) -> list[Port]:
        """Optional inputs come last, so that one branch may hold both their load and their use."""
        ports = [port for port in self.program.inputs if port.name in self._read(results)]
        return sorted(ports, key=lambda port: any(port.name in key for key in self.variants))

    def _forward_body(self, variant: Program, scalars: Scalars, schedule: Schedule) -> list[str]:
        outputs = [port.node for port in variant.outputs]
        printed, results = self._expressions(variant, scalars, schedule, outputs), []
        for port, own in zip(self.program.outputs, variant.outputs, strict=True):
            stored_as_is = own.node.op is ROUND and own.node.detail == own.dtype
            results.append(printed(own.node.args[0] if stored_as_is else own.node))
            results[-1].name = results[-1].name or port.name  # so it isn't inside a store's `if`
        lines, values = listing(results, self._reserved(scalars))
        loads = [self._load(port) for port in self._loaded(results)]
        stores = list(map(self._store, self.program.outputs, values))
        return [*loads, *map(augmented, lines), *self._when_known(stores)]

    def _backward_body(
        self, variant: Program, absent: frozenset[str], scalars: Scalars, schedule: Schedule
    ) -> tuple[list[str], list[str], list[str]]:
        """What a program does before its rows, for each tile of them, and after them."""
        program, axes = self.program, self._axes
        ports = [port for port in program.differentiable if port.name not in absent]
        seeds = [
            (
                own.node,
                node(INPUT, detail=f"d_{port.name}"),
                not self.col or self._has(port, self.col),
            )
            for port, own in zip(program.outputs, variant.outputs, strict=True)
        ]
        holds_rows = program.reduces and not self.in_passes

        def has_columns(value: Node) -> bool:
            """Where programs share a row, gradients keep their columns until the end."""
            return axes.has_columns(value) if holds_rows else not axes.is_reduced(value)

        gradients = differentiate(seeds, [port.node for port in ports], has_columns, axes.has_taps)
        printed = self._expressions(variant, scalars, schedule, [gradients[p.node] for p in ports])
        results = printed.gradients(
            [own.node for own in variant.outputs], gradients, [port.node for port in ports]
        )
        totals = [f"d_{port.name}_total" for port in self.summed]
        finals = [f"d_{port.name}" for port in ports]
        reserved = {*self._reserved(scalars), *self.ports, *totals}
        lines, values = listing(results, reserved, finals)

        read, loaded = self._read(results), self._loaded(results)
        before = [self._load(port) for port in loaded if not self._has(port, self.row)]
        each = [self._load(p, True) for p in program.outputs if f"d_{p.name}" in read]
        each += [self._load(port) for port in loaded if self._has(port, self.row)]
        once, lines = (
            split_invariant(lines, each + self._shared_row()) if self.summed else ([], lines)
        )
        before += once
        each += map(augmented, lines)
        after, stores = [], []
        for port, value in zip(ports, values, strict=True):
            columns = self._has(port, self.col)
            per_row = holds_rows and not columns
            masked = f"tl.where({'row < rows' if per_row else 'mask'}, {value}, 0.0)"
            if port in self.summed:
                total = f"d_{port.name}_total"
                shape = (
                    f"(BLOCK_ROWS, {1 if per_row else 'BLOCK_COLS'})" if self.col else "(BLOCK,)"
                )
                before.append(f"{total} = tl.zeros({shape}, tl.float32)")
                each.append(f"{total} += {masked}")
                along = ", axis=0, keep_dims=True" * columns
                after.append(f"d_{port.name} = tl.sum({total}{along})")
                after.append(self._store(port, f"d_{port.name}", True))
            elif self.splits_rows and not columns:
                stores.append(self._store(port, f"maths.row_sum({value}, in_row)", True))
            else:
                stores.append(self._store(port, value, True))
        return before, each + self._when_known(stores), self._when_known(after)


def _centres_a_product(step: Node) -> bool:
    """Whether it takes a row's mean from a value whose last step may be a product."""
    return is_centred(step) and step.args[0].op.name not in ("input", "round", "add", "sub")


def _adds_in_16_bits(step: Node) -> bool:
    """The compiler does a rounded sum of rounded values in their dtype, and then fuses the two."""
    is_sum = step.op is ROUND and step.args[0].op.name in ("add", "sub")
    return is_sum and any(term.op is ROUND for term in step.args[0].args)
