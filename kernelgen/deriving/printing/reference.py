"""A trace as plain PyTorch: a reference's body, its example arguments, and its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import torch
from torch import nn

from ...plan.probing import NoMatch
from ..code import Expr, fresh_name, in_order, listing
from ..program import Program
from ..spans import WIDEST_ROW, Port, Run
from ..trace.recording import RESERVED, Recording
from ..trace.values import Traced, code_of

SCALAR_TYPES = (bool, int, float, str)
_POSITIVE = "torch.rand({}) + 0.5"
VALUES = ("torch.randn({})", _POSITIVE, "0.8 * torch.rand({}) + 0.1")
LARGEST_EXAMPLE = 2**17  # in elements, so that Triton's interpreter is quick


@dataclass(frozen=True)
class Example:
    sizes: dict[str, int]  # the keyword arguments of `example()`, with their defaults
    arguments: dict[str, str]


def body(results: Sequence[Traced], as_tuple: bool) -> list[str]:
    lines, values = listing([code_of(result) for result in results], RESERVED - {"output"})
    if lines and not as_tuple and lines[-1].startswith(f"{values[0]} = "):
        values = [lines.pop().partition(" = ")[2]]
    return [*lines, f"return {', '.join(values)}{',' * (as_tuple and len(values) == 1)}"]


def arguments(recording: Recording, results: Sequence[Traced]) -> list[str]:
    """The leaves that the results depend on: activations, then weights, then Python values."""
    used = {expr.template for expr in in_order(map(code_of, results), Expr.used)}
    leaves = {name: leaf for name, leaf in recording.leaves.items() if name in used}
    for leaf in leaves.values():
        if not isinstance(leaf.example, (torch.Tensor, *SCALAR_TYPES)):
            raise NoMatch(f"it computes with `{leaf.source}`, a {type(leaf.example).__name__}")
    tensors = recording.tensors
    return sorted(leaves, key=lambda name: (name not in tensors, "." in leaves[name].source))


def formula(results: Sequence[Traced], names: Sequence[str]) -> list[str]:
    """The maths alone, without casts, reshapes and settings."""
    plain: dict[Expr, Expr] = {}
    for expr in in_order(map(code_of, results), lambda item: item.args):
        args = tuple(plain[arg] for arg in expr.args)
        template, hint = expr.maths or expr.template, expr.name or expr.hint
        hint = expr.hint if hint in {other.template for other in plain} else hint
        plain[expr] = args[0] if template == "{0}" and args else Expr(template, args, hint=hint)
    lines, values = listing([plain[code_of(result)] for result in results], names)
    return [*lines, *(f"{name} = {value}" for name, value in zip(names, values, strict=True))]


def example(program: Program, names: Sequence[str], values: str) -> Example:
    """Random arguments of the shapes that were traced, with a keyword for each free size."""
    main, shape = program.main.dims or (), program.example(program.main).shape
    stated = program.stated_axes - program.taps
    keywords: dict[Run, str] = {}
    spelt: dict[Run, str] = {}
    sizes: dict[Run, int] = {}
    for dim, size in zip(main, shape, strict=True):
        if len(set(dim) - program.taps) == 1 and dim[0] not in stated:
            is_width = dim[0] in program.col.axes if program.col else dim == main[-1]
            kind = "tokens" if dim[0] in program.row.axes else "channels"
            kind = "width" if is_width else kind if dim[0] else "batch"
            keywords[dim] = spelt[dim] = fresh_name([kind], keywords.values())
            sizes[dim] = size
            if dim[0] in program.pooled:  # it counts windows
                taps = program.window[program.pooled.index(dim[0])]
                sizes[dim], rest = divmod(size, taps)
                spelt[dim] = f"{taps} * {keywords[dim]}" + f" + {rest}" * bool(rest)

    def tensor(port: Port, weight: bool) -> str:
        value = program.example(port)
        dims = port.dims or [()] * value.ndim
        own = [spelt.get(dim, str(size)) for dim, size in zip(dims, value.shape, strict=True)]
        part = f"[..., :{own[-1]}]" if port.name in program.strided else ""
        size = ", ".join([*own[:-1], f"2 * {own[-1]}"] if part else own) or "()"
        if not value.is_floating_point():
            top = 2 if value.dtype == torch.bool else 16
            return f"torch.randint({top}, [{size.strip('()')}], dtype={value.dtype}){part}"
        # What is positive in the model may have to be, as a variance does.
        positive = not value.is_meta and bool((value > 0).all()) and (weight or value.numel() > 16)
        text = (_POSITIVE if positive and values == VALUES[0] else values).format(size)
        text = f"({text}){part}" if part and not text.endswith(")") else text + part
        kind = "Parameter" if isinstance(value, nn.Parameter) else "Buffer"
        return f"nn.{kind}({text})" if weight else text

    ports, leaves = {port.name: port for port in program.inputs}, program.recording.leaves
    return Example(
        {keywords[dim]: size for dim, size in _shrunk(program, sizes).items()},
        {
            name: tensor(ports[name], "." in leaves[name].source)
            if name in ports
            else code_of(leaves[name].example).template
            for name in names
        },
    )


def _shrunk(program: Program, sizes: dict[Run, int]) -> dict[Run, int]:
    """Halves the largest until the example is small. A row that is too wide to hold stays so."""
    others = program.example(program.main).numel() // prod(sizes.values())
    columns = [dim for dim in sizes if program.col and dim[0] in program.col.axes]
    is_wide = program.has_fixed_width and prod(sizes[dim] for dim in columns) > WIDEST_ROW
    while others * prod(sizes.values()) > LARGEST_EXAMPLE:
        is_narrowest = is_wide and prod(sizes[dim] for dim in columns) <= 2 * WIDEST_ROW
        free = [d for d in sizes if sizes[d] > 3 and not (is_narrowest and d in columns)]
        if not free:
            break
        largest = max(free, key=sizes.__getitem__)
        sizes = {**sizes, largest: (sizes[largest] + 1) // 2}
    return sizes
