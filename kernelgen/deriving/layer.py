"""A layer's forward and its ops' files, derived from a stock class and its recorded calls."""

import ast
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..core.paths import PACKAGE_TEMPLATE
from ..model import Call
from ..model.original import Original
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
    # For a person's own code, a call that has values. `calls` may be on the meta device then.
    real: Call | None = None

    @staticmethod
    def of(cls: Any, calls: Sequence[Call]) -> "Stock":
        if not calls:
            raise NoMatch("it doesn't run on the twin's inputs, so a kernel for it can't be tested")
        return Stock(cls, calls, code.forward_of(cls, own_code=True))

    @staticmethod
    def of_original(original: Original, call: Call) -> "Stock":
        """`cls` is a function, if `--from` names one."""
        target = original.example.target
        if original.example.is_function:
            return Stock(target, [call], code.function_of(target), original.small)
        code.require_source(inspect.unwrap(target.forward))
        forward = code.forward_of(code.owner_of(target), own_code=True)
        if [argument.arg for argument in forward.args.args[:1]] != ["self"]:
            raise NoMatch("its forward doesn't take `self` first, as a decorator's may not")
        return Stock(target, [call], forward, original.small)

    @property
    def is_function(self) -> bool:
        return not isinstance(self.cls, type)

    @property
    def name(self) -> str:
        """How a layer names the class. A package can't import a person's own."""
        return "" if self.is_function else "type(self)" if self.real else self.cls.__name__

    @property
    def globals(self) -> Mapping[str, Any]:
        if self.is_function:
            return code.scope_of(self.cls)
        classes = {cls.__name__: cls for cls in (code.owner_of(self.cls), self.cls)}
        return {**code.scope_of(inspect.unwrap(self.cls.forward)), **classes}

    @property
    def variables(self) -> list[Variables]:
        if not self.is_function:
            return [variables_of(call.module, call.args, call.kwargs) for call in self.calls]
        bound = inspect.signature(self.cls).bind(*self.calls[0].args, **self.calls[0].kwargs)
        bound.apply_defaults()
        return [bound.arguments]

    @property
    def is_decorated(self) -> bool:
        """If so, the body isn't all that runs. The experts' decorator picks a faster one."""
        function: Any = getattr(self.cls, "forward", None)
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
    traced: Sequence[ast.stmt] | None = None  # the statements whose maths the ops took; None: any

    @property
    def provided(self) -> list[str]:
        """The names in the forward that the package itself supplies."""
        helpers = ["convolve_channels_last", "fall_back", "function_name", "track_statistics"]
        return [*self.ops, *helpers, "is_stock", "Stock"]


def op_name(layer: str, forward: ast.FunctionDef, also_taken: Sequence[str] = ()) -> str:
    """An op can't have the name of a module that the package has or may gain, or of a variable."""
    # These folders' files have names that owners give their ops, such as `fp8`. None can clash.
    files = (p for p in PACKAGE_TEMPLATE.rglob("*") if p.parent.name not in ("mixer", "quantized"))
    taken = {path.stem for path in files} | {"layers", "opaque", *RESERVED, *also_taken}
    taken |= code.names_read([forward]) | code.names_written([forward])
    return module_name(layer) + "_op" * (module_name(layer) in taken)


def in_folder(op: str, files: Mapping[str, str]) -> dict[str, str]:
    return {f"{op}/{name}": text for name, text in files.items()}


def derive_layer(stock: Stock, op: str, can_call_stock: bool = True) -> Iterator[LayerCode]:
    if stock.is_decorated:
        keeps = "" if stock.real else ", and Transformers keeps that choice"
        raise NoMatch(f"a decorator decides what its forward runs{keeps}")
    name = stock.name * can_call_stock
    derived = partial(rewrite, stock.forward, stock.globals, stock.variables, op, name)
    full, calls = derived(in_full=True), [stock.real or stock.calls[0]]
    yield with_kernels(full, calls)
    # Smaller ops may pass a proof that those fail, or be the ones that an owner has edited.
    with suppress(NoMatch):
        if ast.dump((smaller := derived()).forward) != ast.dump(full.forward):
            yield with_kernels(smaller, calls)


def with_kernels(found: Rewritten, calls: Sequence[Call]) -> LayerCode:
    """`calls` are those of the stock modules whose code may stay in the layer."""
    files: dict[str, str] = {}
    for op, stretch in found.stretches.items():
        reference = stretch.reference(op)
        files |= in_folder(op, {"reference.py": reference, **derive_op(op, reference)})
    no_gain = [op for op, stretch in found.stretches.items() if not stretch.gains]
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
        traced=traced_statements(found),
    )


def traced_statements(found: Rewritten) -> list[ast.stmt]:
    return [statement for stretch in found.used for statement in stretch.statements]


def _test_sizes(example: Example) -> list[dict[str, int]]:
    """The model's own sizes, a single row, and sizes that leave the last tiles partly empty."""
    rows = [name for name in example.sizes if name != "width"]
    awkward = {name: 83 if name == "width" else 5 for name in example.sizes}
    many = 131 if len(rows) > 1 else 601  # so that several programs share a weight's gradient
    cases = [{}, dict.fromkeys(rows, 1), awkward | dict.fromkeys(rows[:1], many)]
    return [case for index, case in enumerate(cases) if case not in cases[:index]]
