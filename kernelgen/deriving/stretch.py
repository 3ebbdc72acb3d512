"""A run of a forward's statements that can be one kernel, and the reference that it becomes."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..plan import stock_code as code
from ..plan.probing import NoMatch
from .code import branched, in_order
from .op import Parameter, is_finite, parameter, render
from .printing import reference
from .printing.reference import Example
from .trace.recording import Recording
from .trace.source import Scope
from .trace.tracer import Tracer
from .trace.values import INPUT, JOIN, ROUND
from .variants import Trace, holds_at_any_rank, trace, with_optional_tensors

LARGER_STEPS = re.compile(r"pool\dd$|_loss$|^(group|instance|batch)_norm$")


@dataclass(frozen=True)
class Stretch:
    statements: Sequence[ast.stmt]
    globals: Mapping[str, Any]
    outside: Mapping[str, Any]  # the values of the variables that it reads, in the example
    wanted: Sequence[str] = ()  # the variables that later statements read
    in_full: bool = True  # or else without `LARGER_STEPS`
    training: bool = False  # the mode of any batch norms

    def _run(self, recording: Recording) -> Any:
        return self._outcome(recording)[1]

    def _outcome(self, recording: Recording) -> tuple[list[str] | None, Any]:
        """In `train()`, the results end with each batch norm's statistics."""
        scope, recording.training = Scope(self.globals, outside=self.outside), self.training
        returned = Tracer(recording).run(self.statements, scope)
        names = [name for name in scope.variables if name in self.wanted]
        values = tuple(scope.variables[name] for name in names)
        result = returned.value if returned else values[0] if len(values) == 1 else values
        if statistics := [value for pair in recording.statistics.values() for value in pair]:
            if returned and isinstance(result, tuple):
                raise NoMatch("it returns several results of a batch norm")
            result = (*([result] if returned else values), *statistics)
        return None if returned else names, result

    @cached_property
    def in_training(self) -> "Stretch | None":
        """The same statements in `train()`, if they have a batch norm, which then differs."""
        differs = self.traced.recording.statistics and not self.training
        return replace(self, training=True) if differs else None

    def call(self, op: str) -> list[ast.stmt]:
        """What the layer does in place of the statements."""
        call = f"{op}({', '.join(self.arguments)})"
        norms = self.traced.recording.statistics if self.training else {}
        if self.targets is None and not norms:
            return [code.statement(f"return {call}")]
        pairs = {
            norm: f"_part{i}_batch_mean, _part{i}_batch_variance" for i, norm in enumerate(norms)
        }
        targets = ["_part0_normalized"] if self.targets is None else self.targets
        lines = [f"{', '.join([*targets, *pairs.values()])} = {call}"]
        lines += [f"track_statistics({norm}, {pair})" for norm, pair in pairs.items()]
        return list(
            map(code.statement, lines + ["return _part0_normalized"] * (self.targets is None))
        )

    @cached_property
    def traced(self) -> Trace:
        """Raises `NoMatch` for a statement that the tracer can't follow."""
        traced = trace(self._run)
        if not self.in_full and (larger := [*filter(LARGER_STEPS.search, traced.recording.steps)]):
            raise NoMatch(f"`{min(larger)}` is more than this kernel takes in")
        return traced

    @cached_property
    def targets(self) -> list[str] | None:
        """The variables that take the op's results. None if the forward returns them."""
        return self._outcome(Recording())[0]

    @cached_property
    def launches_saved(self) -> int:
        """Raises `NoMatch` if the statements aren't one kernel."""
        program = self.traced.program
        self.traced.recording.conditions()
        if self.in_training:
            self.in_training.launches_saved, self.in_training.guards  # noqa: B018
        if not program.differentiable:
            raise NoMatch("it has no floating-point input")
        steps = in_order([port.node for port in program.outputs], lambda node: node.args)
        if all(step.op in (INPUT, ROUND, JOIN) for step in steps):
            raise NoMatch("it computes nothing")
        read = [port for port in program.inputs if port.name in self._names]
        copies = sum(
            not (program.example(port).is_contiguous() or port.name in program.strided)
            for port in read
        )
        return self.traced.recording.launches - 1 - copies

    @property
    def gains(self) -> bool:
        """PyTorch's own poolings, and its norms over few rows, are far from the speed of memory."""
        program, steps = self.traced.program, self.traced.recording.steps
        norms = {"batch_norm", "instance_norm", *["layer_norm"] * program.may_split_rows}
        return self.launches_saved > 0 or bool(program.pooled or steps & norms)

    @cached_property
    def _names(self) -> list[str]:
        return reference.arguments(self.traced.recording, self.traced.results)

    @cached_property
    def _variants(self) -> dict[frozenset[str], Trace]:
        """Arguments that may be None get a branch in the kernel. A module's weights get a guard."""
        recording = self.traced.recording
        names = [name for name in self._names if name in recording.optional]
        names = [name for name in names if "." not in recording.leaves[name].source]
        return with_optional_tensors(self._run, self.traced, names)

    @property
    def _optional(self) -> set[str]:
        return {name for absent in self._variants for name in absent}

    @property
    def arguments(self) -> list[str]:
        """What the layer passes to the op."""
        return [self.traced.recording.leaves[name].source for name in self._names]

    @cached_property
    def guards(self) -> list[str]:
        """Tests, in the layer's own terms, under which the reference equals the statements."""
        recording = self.traced.recording
        sources = {name: leaf.source for name, leaf in recording.leaves.items()}
        tests = [test for t in self._variants.values() for test in t.recording.conditions(sources)]
        # Tests keep the stock code's order, in which each can be evaluated if those before it hold.
        for name, source in sources.items():
            if name in recording.optional - self._optional:
                readers = (i for i, test in enumerate(tests) if f"{source}." in test)
                tests.insert(next(readers, len(tests)), f"{source} is not None")
        if not holds_at_any_rank(self._run, self._variants, self._outline):
            ranks = {name: len(recording.tensors[name].dims) for name in self._ranked()}
            tests += [f"{sources[name]}.ndim == {rank}" for name, rank in ranks.items()]
        return list(dict.fromkeys(tests))

    def _ranked(self) -> list[str]:
        """The activations whose rank the reference may have built in, by reading their shapes."""
        recording = self.traced.recording
        names = [name for name in recording.tensors if "." not in recording.leaves[name].source]
        return [name for name in names if name not in self._optional] * recording.read_a_shape

    def _outline(self, traced: Trace) -> object:
        return self._body(traced), traced.recording.conditions()

    def _body(self, traced: Trace) -> list[str]:
        return reference.body(traced.results, isinstance(traced.returned, tuple))

    @cached_property
    def example(self) -> Example:
        """The first kind of random values that the maths is defined for."""
        kinds = [reference.example(self.traced.program, self._names, v) for v in reference.VALUES]
        return next((k for k in kinds if is_finite("op", self._source("op", k))), kinds[0])

    @property
    def parameters(self) -> list[Parameter]:
        leaves = self.traced.recording.leaves
        return [parameter(n, leaves[n].example, n in self._optional) for n in self._names]

    @property
    def returns(self) -> str:
        several = isinstance(self.traced.returned, tuple)
        return f"tuple[{', '.join(['Tensor'] * len(self.traced.results))}]" if several else "Tensor"

    @property
    def position(self) -> int | None:
        """Of the first result, if there is a tuple of them."""
        return 0 if isinstance(self.traced.returned, tuple) else None

    @cached_property
    def form(self) -> object:
        """Equal for stretches that one op can serve, such as the norms of q and k."""
        bodies = {absent: self._body(traced) for absent, traced in self._variants.items()}
        tensors = [self.example.arguments[p.name] for p in self.parameters if p.is_tensor]
        return self.parameters, bodies, tensors

    def reference(self, op: str, derived: bool = True) -> str:
        return self._source(op, self.example, derived)

    def _source(self, op: str, example: Example, derived: bool = True) -> str:
        body = branched({absent: self._body(traced) for absent, traced in self._variants.items()})
        return render(
            "reference.py",
            op=op,
            derived=derived,
            parameters=self.parameters,
            returns=self.returns,
            body=body,
            example=example,
        )
