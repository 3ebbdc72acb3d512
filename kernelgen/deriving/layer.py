"""A layer's forward and its ops' files, derived from a stock class and its recorded calls."""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.paths import PACKAGE_TEMPLATE
from ..model import Call
from ..plan import stock_code as code
from ..plan.compiling import compiles_whole
from ..plan.names import module_name
from ..plan.probing import NoMatch
from .forward import Rewritten, Variables, rewrite, variables_of
from .op import derive_op
from .printing.reference import Example
from .trace.recording import RESERVED

# These decorators don't change what a forward computes.
_HARMLESS = ("auto_docstring", "deprecate_kwarg", "use_kernelized_func")


@dataclass(frozen=True)
class Stock:
    cls: Any
    calls: Sequence[Call]
    forward: ast.FunctionDef

    @staticmethod
    def of(cls: Any, calls: Sequence[Call]) -> "Stock":
        if not calls:
            raise NoMatch("it doesn't run on the twin's inputs, so a kernel for it can't be tested")
        return Stock(cls, calls, code.forward_of(cls, own_code=True))

    @property
    def globals(self) -> Mapping[str, Any]:
        return {**inspect.unwrap(self.cls.forward).__globals__, self.cls.__name__: self.cls}

    @property
    def variables(self) -> list[Variables]:
        return [variables_of(call.module, call.args, call.kwargs) for call in self.calls]

    @property
    def is_decorated(self) -> bool:
        """If so, the body isn't all that runs. The experts' decorator picks a faster one."""
        function = self.cls.forward
        while hasattr(function, "__wrapped__"):
            if not function.__code__.co_qualname.startswith(_HARMLESS):
                return True
            function = function.__wrapped__
        return False


@dataclass(frozen=True)
class LayerCode:
    forward: ast.FunctionDef
    # Each op, with the sizes that its test gives `example()`. A starter op has none.
    ops: Mapping[str, list[dict[str, int]] | None]
    files: Mapping[str, str]
    can_compile: bool
    limits: tuple[str, ...] = ()  # on its speed
    stayed: tuple[str, ...] = ()  # what stays in PyTorch, and why
    launches_saved: int = 0
    copies_forward: bool = True

    @property
    def provided(self) -> list[str]:
        """The names in the forward that the package itself supplies."""
        return [*self.ops, "fall_back", "function_name", "is_stock", "Stock"]


def op_name(layer: str, forward: ast.FunctionDef) -> str:
    """An op can't have the name of a module that the package has or may gain, or of a variable."""
    # These folders' files have names that owners give their ops, such as `fp8`. None can clash.
    files = (p for p in PACKAGE_TEMPLATE.rglob("*") if p.parent.name not in ("mixer", "quantized"))
    taken = {path.stem for path in files} | {"layers", "opaque", *RESERVED}
    taken |= code.names_read([forward]) | code.names_written([forward])
    return module_name(layer) + "_op" * (module_name(layer) in taken)


def in_folder(op: str, files: Mapping[str, str]) -> dict[str, str]:
    return {f"{op}/{name}": text for name, text in files.items()}


def derive_layer(stock: Stock, op: str, can_call_stock: bool = True) -> Iterator[LayerCode]:
    if stock.is_decorated:
        raise NoMatch(
            "a decorator decides what its forward runs, and Transformers keeps that choice"
        )
    name = stock.cls.__name__ * can_call_stock
    found = rewrite(stock.forward, stock.globals, stock.variables, op, name)
    yield with_kernels(found, stock.calls[:1])


def with_kernels(found: Rewritten, calls: Sequence[Call]) -> LayerCode:
    """`calls` are those of the stock modules whose code may stay in the layer."""
    files: dict[str, str] = {}
    for op, stretch in found.stretches.items():
        reference = stretch.reference(op)
        files |= in_folder(op, {"reference.py": reference, **derive_op(op, reference)})
    no_gain = [op for op, stretch in found.stretches.items() if stretch.launches_saved < 1]
    return LayerCode(
        found.forward,
        {op: _test_sizes(stretch.example) for op, stretch in found.stretches.items()},
        files,
        can_compile=found.is_whole or all(map(compiles_whole, calls)),
        limits=tuple(
            f"`{op}` takes as many launches as the stock code, so expect no gain from it yet."
            for op in no_gain
        ),
        stayed=tuple(
            f"Left in PyTorch: {', '.join(dict.fromkeys(steps))}, because {reason}."
            for reason, steps in found.stayed.items()
        ),
        launches_saved=found.launches_saved,
        copies_forward=not found.is_whole,
    )


def _test_sizes(example: Example) -> list[dict[str, int]]:
    """The model's own sizes, a single row, and sizes that leave the last tiles partly empty."""
    rows = [name for name in example.sizes if name != "width"]
    awkward = {name: 83 if name == "width" else 5 for name in example.sizes}
    many = 131 if len(rows) > 1 else 601  # so that several programs share a weight's gradient
    cases = [{}, dict.fromkeys(rows, 1), awkward | dict.fromkeys(rows[:1], many)]
    return [case for index, case in enumerate(cases) if case not in cases[:index]]
