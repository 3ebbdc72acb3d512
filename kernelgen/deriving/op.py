"""From an op's `reference.py` to its other files."""

import ast
import functools
import inspect
import linecache
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import torch

from ..core.errors import one_line
from ..model.nested import tensors_in
from ..plan.probing import NoMatch, seeded
from .printing import reference
from .printing.kernels import KernelPrinter
from .program import Program
from .spans import WIDEST_ROW, Port
from .trace.recording import Recording
from .trace.tracer import Tracer
from .trace.values import AUTOCAST
from .variants import Trace, holds_at_any_rank, trace, widened_inputs, with_optional_tensors


@dataclass(frozen=True)
class Parameter:
    """An argument of an op."""

    name: str
    annotation: str
    default: str = ""

    @property
    def is_tensor(self) -> bool:
        return "Tensor" in self.annotation

    @property
    def is_optional(self) -> bool:
        return self.annotation.startswith("Optional")

    def __str__(self) -> str:
        return f"{self.name}: {self.annotation}"


def parameter(name: str, example: Any, optional: bool = False, default: str = "") -> Parameter:
    kind = "Tensor" if isinstance(example, torch.Tensor) else type(example).__name__
    if kind != "Tensor" and type(example) not in reference.SCALAR_TYPES:
        raise NoMatch(f"`{name}` is a {kind}, and an op takes tensors, numbers and strings")
    return Parameter(name, f"Optional[{kind}]" if optional else kind, default)


@functools.cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, **context: Any) -> str:
    text = _templates().get_template(f"{template}.jinja").render(context)
    return _without_unused_imports(text) if template.endswith(".py") else text + "\n"


def _without_unused_imports(source: str) -> str:
    """Templates import all that any op may need, one line for each module."""
    tree, lines = ast.parse(source), source.split("\n")
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in reversed(tree.body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            node.names = [alias for alias in node.names if (alias.asname or alias.name) in used]
            lines[node.lineno - 1 : node.end_lineno] = [ast.unparse(node)] * bool(node.names)
    return "\n".join(lines)


def derive_op(op: str, source: str) -> dict[str, str]:
    """`__init__.py`, `kernel.py` and `tuning.py`, for the function `op` in `source`.

    It runs `source`, and calls the `example()` in it for arguments to trace with.
    """
    function, example = _load(op, source)

    def run(recording: Recording) -> Any:
        values = {name: recording.read(name, value) for name, value in example.items()}
        return Tracer(recording).call(function, (), values)

    full = trace(run)
    program, leaves = full.program, full.recording.leaves
    defaults = {name: p.default for name, p in inspect.signature(function).parameters.items()}
    # A weight of `F.layer_norm` may be None too, but only the signature can say that it ever is.
    annotations = {name: str(kind) for name, kind in function.__annotations__.items()}
    declared = [
        name
        for name in full.recording.tensors
        if defaults[leaves[name].source] is None
        or re.search("Optional|None", annotations.get(leaves[name].source, ""))
    ]
    traces = with_optional_tensors(run, full, declared)
    optional = {name for absent in traces for name in absent}
    printer = KernelPrinter({absent: traced.program for absent, traced in traces.items()})

    parameters = []
    for name, leaf in leaves.items():
        default = defaults[leaf.source]
        given = "" if default is inspect.Parameter.empty else repr(default)
        parameters.append(parameter(name, leaf.example, name in optional, given))
    if len(parameters) != len(example):
        raise NoMatch("an op takes only tensors, numbers and strings")
    any_rank = holds_at_any_rank(run, traces, _outline)
    context = {
        "op": op,
        "program": program,
        "printer": printer,
        "forward": printer.forward(),
        "backward": printer.backward(),
        "parameters": parameters,
        "tensors": [p for p in parameters if p.is_tensor],
        "scalars": [p for p in parameters if not p.is_tensor],
        "optional": optional,
        "floats": [p.name for p in program.inputs if program.example(p).is_floating_point()],
        "widened": widened_inputs(traces),
        "returns_tuple": isinstance(full.returned, tuple),
        "formula": reference.formula(full.results, [port.name for port in program.outputs]),
        "allocations": [_allocation(program, port) for port in program.outputs],
        "conditions": [
            *(f"{name} is not None" for name in declared if name not in optional),
            *_conditions(program, optional, any_rank),
            *(test for traced in traces.values() for test in traced.recording.conditions()),
        ],
    }
    return {name: render(name, **context) for name in ("__init__.py", "kernel.py", "tuning.py")}


def is_finite(op: str, source: str) -> bool:
    """Whether a reference's results are, on its own example."""
    with seeded():
        function, example = _load(op, source)
        return all(result.isfinite().all() for result in tensors_in(function(**example)))


def _load(op: str, source: str) -> tuple[Any, dict[str, Any]]:
    name = f"<{op}/reference.py>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "reference"}
    try:
        exec(compile(source, name, "exec", dont_inherit=True), namespace)
        missing = [
            wanted for wanted in (op, "example") if not inspect.isfunction(namespace.get(wanted))
        ]
        if missing:
            raise NoMatch(f"it has no function `{missing[0]}`")
        signature = inspect.signature(namespace[op])
        if any(p.kind is not p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values()):
            raise NoMatch("an op takes only plain arguments, with no `*` or `/`")
        with torch.random.fork_rng(devices=[]):
            bound = signature.bind(**namespace["example"]())
            bound.apply_defaults()
            with torch.no_grad():
                namespace[op](**bound.arguments)
    except NoMatch:
        raise
    except Exception as error:  # the author's code
        raise NoMatch(f"it fails on its own `example()` ({one_line(error)})") from error
    return namespace[op], dict(bound.arguments)


def _outline(traced: Trace) -> object:
    program = traced.program
    kernel = KernelPrinter({frozenset(): program}).forward()
    shapes = [program.shape_of(port) for port in program.outputs]
    return kernel, shapes, program.conditions, program.size_assignments()


def _conditions(program: Program, optional: set[str], any_rank: bool) -> list[str]:
    x, rank = program.main.name, len(program.main.dims or ())
    found = [f"{x}.ndim >= {program.least_rank}" if any_rank else f"{x}.ndim == {rank}"]
    found += program.conditions
    for port in program.inputs:
        example = program.example(port)
        if not example.is_floating_point():
            found.append(f"{port.name}.dtype == {example.dtype}")
        elif port.dims is not None and port not in program.differentiable:
            found.append(f"{port.name}.requires_grad is False")
        if not example.ndim:  # PyTorch lets such a tensor stay on the CPU
            found.append(f"{port.name}.is_cpu == {x}.is_cpu")
    if program.reduces and program.col and not program.may_split_rows:
        found.append(f"{program.size_of(program.col)} <= {WIDEST_ROW}")
    if program.reduces and program.recording.steps & {"batch_norm", "instance_norm"}:
        found.append(f"{program.reduced_size} > 1")  # or else PyTorch raises an error
    if program.pooled:
        found.append(f"math.prod({x}.shape[{program.pooled_dims[0]}:]) < 2**31")
    return [
        f"({name} is None or {test})" if (name := test.partition(".")[0]) in optional else test
        for test in found
    ]


def _allocation(program: Program, port: Port) -> str:
    x, members = program.main.name, port.dtype - {AUTOCAST}
    sources = [p.name for p in program.inputs if p.name in members]
    fixed = sorted(str(member) for member in members if isinstance(member, torch.dtype))
    if "torch.float32" in fixed or not sources:
        dtype = fixed[0] if len(members) == 1 else "torch.float32"
    elif fixed:
        raise NoMatch("its result mixes a fixed 16-bit dtype with an input's")
    else:
        dtype = f"{sources[0]}.dtype" if len(sources) == 1 else f"promoted({', '.join(sources)})"
    setting = "" if dtype == f"{x}.dtype" else f", dtype={dtype}"
    if port.dims == program.main.dims:
        return f"torch.empty_like({x}{setting})"
    return f"{x}.new_empty({program.shape_of(port)}{setting})"
