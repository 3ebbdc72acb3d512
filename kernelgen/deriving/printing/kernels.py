"""The bodies and signatures of an op's two Triton kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..code import Expr, augmented, branched, in_order, listing, split_invariant, tidied
from ..gradients import differentiate
from ..program import Port, Program, Span
from ..trace.recording import RESERVED
from ..trace.reductions import row_mean
from ..trace.values import FLAG, INPUT, ROUND, Node, node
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


class KernelPrinter:
    def __init__(self, variants: Variants) -> None:
        self.variants = variants
        self.program = program = variants[frozenset()]
        self.row, self.col = program.row, program.col
        # Without a reduction, several programs can share a row.
        self.splits_rows = bool(self.col) and not program.reduces
        self.width = "WIDTH" if program.has_fixed_width else "width"
        self.block = "BLOCK_ROWS" if self.col else "BLOCK"
        self.ports = {port.name: port for port in (*program.inputs, *program.outputs)}
        # Gradients that a program adds up over its rows, in a loop.
        self.summed = [p for p in program.differentiable if not self._has(p, self.row)]

    def forward(self) -> Kernel:
        scalars = Scalars(self.program.recording.leaves)
        bodies = {k: self._forward_body(v, scalars) for k, v in self.variants.items()}
        body = ["take_turn(OVERLAP)", *self._position(), *self._tile(), "", *self._merged(bodies)]
        return self._kernel([f"{name}_ptr" for name in self.ports], scalars, body, "OVERLAP")

    def backward(self) -> Kernel:
        program, scalars = self.program, Scalars(self.program.recording.leaves)
        parts = {k: self._backward_body(v, k, scalars) for k, v in self.variants.items()}
        before, each, after = (self._merged({k: p[i] for k, p in parts.items()}) for i in range(3))
        pointers = [
            *(f"d_{port.name}_ptr" for port in program.outputs),
            *(f"{port.name}_ptr" for port in program.inputs),
            *(f"d_{port.name}_ptr" for port in program.differentiable),
        ]
        if not self.summed:
            body = ["take_turn(OVERLAP)", *self._position(), *self._tile(), "", *before, *each]
            return self._kernel(pointers, scalars, body, "OVERLAP")
        steps = f"split * {self.block}, {self.row.size}, splits * {self.block}"
        body = [
            *self._position("split"),
            *before,
            "",
            f"for start in tl.range({steps}, num_stages=STAGES):",
            *(f"    {line}" for line in (*self._tile("start"), *each)),
            "",
            *after,
        ]
        return self._kernel(pointers, scalars, body, "STAGES")

    @property
    def loads_a_step(self) -> int:
        """The tiles that the backward kernel reads in each step of its loop, at most."""
        return sum(self._has(port, self.row) for port in self.ports.values())

    @property
    def needs_rounded_products(self) -> bool:
        """Whether a fused multiply-add would give another result than PyTorch's two steps."""
        results = [port.node for variant in self.variants.values() for port in variant.outputs]
        steps = in_order(results, lambda step: step.args)
        return any(_centres_a_product(step) or _adds_in_16_bits(step) for step in steps)

    def partial_sums(self, port: Port) -> list[tuple[str, str]]:
        """The indices, with their counts, that tell apart the programs which share a gradient."""
        found = [("split", "splits")] * (not self._has(port, self.row))
        found += [(s.index, s.size) for s in self.program.fixed if not self._has(port, s)]
        lacks_columns = self.splits_rows and not self._has(port, self.col)
        return found + [("col_block", "col_blocks")] * lacks_columns

    def _kernel(self, pointers: list[str], scalars: Scalars, body: list[str], last: str) -> Kernel:
        spans = [s for s in reversed(self.program.spans) if self._size(s) != "WIDTH"]
        integers = {f"{name}_stride": f"row_stride({name})" for name in self.program.strided}
        integers |= {span.size: span.size for span in spans}
        integers |= {"splits": "grid.splits"} if last == "STAGES" else {}
        # Only sizes that affect the alignment of a row's start are worth compiling for.
        outer = [s.size for s in spans if s is not self.program.spans[-1] and s is not self.col]
        constants = ["WIDTH"] * (self.width == "WIDTH") + [self.block]
        return Kernel(
            pointers,
            integers,
            [name for name in integers if name in (*outer, "splits")],
            {name: text for text, name in scalars.names.items()},
            constants + ["BLOCK_COLS"] * bool(self.col) + [last],
            body,
        )

    def _merged(self, variants: Mapping[frozenset[str], list[str]]) -> list[str]:
        return branched(variants, "{}_ptr is {}")

    def _position(self, program: str = "program") -> list[str]:
        """Where this program is in the grid. Offsets are 64-bit, for tensors past 2^31 elements."""
        lines = [f"{program} = tl.program_id(0).to(tl.int64)"]
        steps = [(span.index, span.size) for span in reversed(self.program.fixed)]
        if self.splits_rows:
            lines.insert(0, f"col_blocks = tl.cdiv({self.width}, BLOCK_COLS)")
            steps.insert(0, ("col_block", "col_blocks"))
        for index, size in steps:
            lines.append(f"{program}, {index} = {program} // {size}, {program} % {size}")
        start = "col_block * BLOCK_COLS + " * self.splits_rows
        columns = [
            f"col = {start}tl.arange(0, BLOCK_COLS)[None, :]",
            f"in_row = col < {self.width}",
        ]
        return lines + columns * bool(self.col)

    def _tile(self, start: str = "") -> list[str]:
        start = start or f"program * {self.block}"
        if not self.col:
            return [f"index = {start} + tl.arange(0, BLOCK)", "mask = index < count"]
        indices = self._indices(self.program.main)
        cut = sum(span.axes < self.program.last_dim[:1] for span in self.program.spans)
        return [
            f"row = {start} + tl.arange(0, BLOCK_ROWS)[:, None]",
            f"offset = {self._offset(indices)}",
            *(
                f"{name}_offset = {tidied(f'({self._offset(indices[:cut])}) * {name}_stride')}"
                f" + {self._offset(indices[cut:])}"
                for name in self.program.strided
            ),
            "mask = (row < rows) & in_row",
        ]

    def _has(self, port: Port, span: Span | None) -> bool:
        return span in self.program.spans_of(port)

    def _size(self, span: Span) -> str:
        return self.width if span is self.col else span.size

    def _indices(self, port: Port) -> list[tuple[str, str]]:
        return [(span.index, self._size(span)) for span in self.program.spans_of(port)]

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
        if port.name in self.program.strided and not gradient:
            pointer += f" + {port.name}_offset"
        elif self.col and indices == self._indices(self.program.main):
            pointer += " + offset"
        elif indices:
            pointer += f" + {self._offset(indices)}"
        rows, columns = self._has(port, self.row), self._has(port, self.col)
        if rows and (columns or not self.col):
            return pointer, "mask"
        return pointer, "row < rows" if rows else "in_row" if columns else ""

    def _load(self, port: Port, gradient: bool = False) -> str:
        pointer, mask = self._access(port, gradient)
        load = f"tl.load({pointer}, {mask}, other=0)" if mask else f"tl.load({pointer})"
        converted = f"{load} != 0" if port.node.op is FLAG else f"{load}.to(tl.float32)"
        return f"{'d_' * gradient}{port.name} = {converted}"

    def _store(self, port: Port, value: str, gradient: bool = False) -> str:
        pointer, mask = self._access(port, gradient)
        return f"tl.store({', '.join(filter(None, [pointer, value, mask]))})"

    def _expressions(self, variant: Program, scalars: Scalars) -> Expressions:
        columns = [port.name for port in self.program.inputs if self._has(port, self.col)]
        columns += [f"d_{port.name}" for port in self.program.outputs if self._has(port, self.col)]
        return Expressions(
            variant.recording, scalars, with_columns=columns, rounds=True, width=self.width
        )

    def _reserved(self, scalars: Scalars) -> set[str]:
        spans = [name for span in self.program.spans for name in (span.index, span.size)]
        strides = [f"{n}_{kind}" for n in self.program.strided for kind in ("stride", "offset")]
        pointers = [f"{prefix}{name}_ptr" for name in self.ports for prefix in ("", "d_")]
        return {*RESERVED, *spans, *strides, *pointers, *scalars.names.values()} - {"output"}

    def _read(self, results: Sequence[Expr]) -> set[str]:
        return {expr.template for expr in in_order(results, Expr.used) if not expr.args}

    def _loaded(self, results: Sequence[Expr]) -> list[Port]:
        """Optional inputs come last, so that one branch may hold both their load and their use."""
        ports = [port for port in self.program.inputs if port.name in self._read(results)]
        return sorted(ports, key=lambda port: any(port.name in key for key in self.variants))

    def _forward_body(self, variant: Program, scalars: Scalars) -> list[str]:
        printed, results = self._expressions(variant, scalars), []
        for port, own in zip(self.program.outputs, variant.outputs, strict=True):
            stored_as_is = own.node.op is ROUND and own.node.detail == own.dtype
            results.append(printed(own.node.args[0] if stored_as_is else own.node))
            results[-1].name = results[-1].name or port.name
        lines, values = listing(results, self._reserved(scalars))
        loads = [self._load(port) for port in self._loaded(results)]
        return [*loads, *map(augmented, lines), *map(self._store, self.program.outputs, values)]

    def _backward_body(
        self, variant: Program, absent: frozenset[str], scalars: Scalars
    ) -> tuple[list[str], list[str], list[str]]:
        """What a program does before its rows, for each tile of them, and after them."""
        program, printed = self.program, self._expressions(variant, scalars)
        ports = [port for port in program.differentiable if port.name not in absent]
        seeds = [
            (own.node, node(INPUT, detail=f"d_{port.name}"), self._has(port, self.col))
            for port, own in zip(program.outputs, variant.outputs, strict=True)
        ]
        # Where programs share a row, gradients keep their columns until the end.
        has_columns = printed.has_columns if program.reduces else lambda _: True
        gradients = differentiate(seeds, [port.node for port in ports], has_columns)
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
        once, lines = split_invariant(lines, each) if self.summed else ([], lines)
        before += once
        each += map(augmented, lines)
        after = []
        for port, value in zip(ports, values, strict=True):
            columns = self._has(port, self.col)
            per_row = program.reduces and not columns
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
                each.append(self._store(port, f"maths.row_sum({value}, in_row)", True))
            else:
                each.append(self._store(port, value, True))
        return before, each, after


def _centres_a_product(step: Node) -> bool:
    """Whether it takes a row's mean from a value whose last step may be a product."""
    return (
        step.op.name == "sub"
        and step.args[1] is row_mean(step.args[0]).node
        and step.args[0].op.name not in ("input", "round", "add", "sub")
    )


def _adds_in_16_bits(step: Node) -> bool:
    """The compiler does a rounded sum of rounded values in their dtype, and then fuses the two."""
    is_sum = step.op is ROUND and step.args[0].op.name in ("add", "sub")
    return is_sum and any(term.op is ROUND for term in step.args[0].args)
