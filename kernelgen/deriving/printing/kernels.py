"""The bodies and signatures of an op's two Triton kernels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from ..code import Expr, augmented, branched, in_order, listing, split_invariant
from ..gradients import differentiate, is_centred
from ..program import Program
from ..spans import Port
from ..trace.recording import RESERVED
from ..trace.values import INPUT, ROUND, Node, node
from .addressing import Addressing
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


class KernelPrinter(Addressing):
    def __init__(self, variants: Variants) -> None:
        self.variants = variants
        super().__init__(program := variants[frozenset()])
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
