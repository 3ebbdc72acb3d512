"""Cutting a module's forward into stretches, and rewriting it to call an op for each."""

import ast
import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ..plan import stock_code as code
from ..plan.probing import NoMatch
from . import convolutions
from .code import fresh_name
from .statements import (
    Moment,
    can_go_before,
    joined,
    makes_a_tensor,
    name_temporaries,
    read_later,
    steps_of,
    value_of,
    watch_steps,
)
from .stretch import Stretch

Variables = Mapping[str, Any]  # `self` and the arguments of one call


@dataclass
class Rewritten:
    forward: ast.FunctionDef
    stretches: dict[str, Stretch] = field(default_factory=dict)  # by the name of the op
    used: list[Stretch] = field(default_factory=list)  # for each call. Several may share an op
    stayed: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by reason
    is_whole: bool = False  # one op does all of it

    @property
    def launches_saved(self) -> int:
        saved = [stretch.launches_saved for stretch in self.used]
        return saved[0] if self.is_whole else sum(saved)


def variables_of(module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Variables:
    bound = inspect.signature(type(module).forward).bind(module, *args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def rewrite(
    forward: ast.FunctionDef,
    globals_: Mapping[str, Any],
    calls: Sequence[Variables],
    op: str,
    stock: str,
    in_full: bool = False,
) -> Rewritten:
    """Raises `NoMatch` if no part of `forward` can be a kernel.

    `stock` names the class whose forward the layer calls when a guard fails. It may be empty.
    Only `in_full` do kernels take in a convolution's bias and layout, and `LARGER_STEPS`.
    """
    result = Rewritten(copy.deepcopy(forward))
    try:
        result.forward.body = _as_one_op(result, globals_, calls, op, stock, in_full)
        result.is_whole = True
    except NoMatch as whole:
        globals_ = {**globals_, convolutions.HELPER: convolutions.as_on_a_gpu}
        for wants_gain in (True, False):  # a kernel that gains nothing is only better than none
            cutter = _Cutter(result, globals_, op, wants_gain, in_full)
            body = cutter.whole(forward.body, calls[0])
            if result.stretches:
                break
        else:
            if any("matmul" in reason for reason in result.stayed):
                raise NoMatch("it has no elementwise steps of its own beside its matmuls") from None
            raise whole
        result.forward.body = body
        name_temporaries(result.forward)
    ast.fix_missing_locations(result.forward)
    return result


def _own_copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return copy.deepcopy(value.detach())  # with its strides
    if type(value) in (dict, tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        copies = {key: _own_copy(item) for key, item in items}
        return copies if isinstance(value, dict) else tuple(copies.values())
    is_state = isinstance(value, list) or "Cache" in type(value).__name__
    return copy.deepcopy(value) if is_state else value


def _as_one_op(
    result: Rewritten,
    globals_: Variables,
    calls: Sequence[Variables],
    op: str,
    stock: str,
    in_full: bool,
) -> list[ast.stmt]:
    """Instances on different branches, such as norms with and without a weight, get an op each."""
    forward = result.forward
    found: dict[tuple[str, ...], Stretch] = {}
    tried = set()
    for variables in calls:
        stretch = Stretch(forward.body, globals_, variables, in_full=in_full)
        try:
            if (tests := tuple(stretch.traced.recording.conditions())) in tried:
                continue
            tried.add(tests)
            if stretch.targets is not None or stretch.launches_saved + _copies(stretch) < 0:
                raise NoMatch("it computes nothing")
            found.setdefault(tuple(stretch.guards), stretch)
        except NoMatch:
            if not found:
                raise
    body: list[ast.stmt] = []
    for stretch in found.values():
        body += _calls(result, stretch, op, [])
        if not stretch.guards:
            return body
    otherwise = [code.statement(f"return {stock_call(forward, stock)}")] if stock else forward.body
    return [*body, _warning(op), *otherwise]


def _copies(stretch: Stretch) -> int:
    return stretch.traced.recording.launches - 1 - stretch.launches_saved


def stock_call(forward: ast.FunctionDef, stock: str) -> str:
    given = forward.args
    passed = [argument.arg for argument in (*given.posonlyargs, *given.args)]
    passed += [f"*{given.vararg.arg}"] if given.vararg else []
    passed += [f"{argument.arg}={argument.arg}" for argument in given.kwonlyargs]
    passed += [f"**{given.kwarg.arg}"] if given.kwarg else []
    return f"{stock}.forward({', '.join(passed)})"


def _calls(
    result: Rewritten, stretch: Stretch, op: str, otherwise: list[ast.stmt]
) -> list[ast.stmt]:
    """The call of the stretch's op, under its guards. With a batch norm, `train()` has its own."""
    name = _name_of(result, stretch, op)
    result.used.append(stretch)
    if trained := stretch.in_training:
        call = trained.call(_name_of(result, trained, f"{name}_in_training"))
        otherwise = [ast.If(_all_of(trained.guards), call, otherwise)]
    call = stretch.call(name)
    return [ast.If(_all_of(stretch.guards), call, otherwise)] if stretch.guards else call


def _name_of(result: Rewritten, stretch: Stretch, op: str) -> str:
    alike = (name for name, other in result.stretches.items() if other.form == stretch.form)
    name = next(alike, None) or fresh_name([op], result.stretches)
    result.stretches.setdefault(name, stretch)
    return name


def _all_of(guards: Sequence[str]) -> ast.expr:
    return code.expression(" and ".join(f"({guard})" for guard in guards))


def _warning(op: str) -> ast.stmt:
    return code.statement(f"fall_back('{op} has no kernel for these settings, children or hooks')")


@dataclass(frozen=True)
class _Cutter:
    """Replaces each stretch in a block of statements by a call of its op."""

    result: Rewritten
    globals: Variables
    op: str
    wants_gain: bool
    in_full: bool
    halves: dict[ast.stmt, str] = field(default_factory=dict)  # see `split_convolutions`
    unsplit: set[str] = field(default_factory=set)

    def whole(self, body: Sequence[ast.stmt], variables: Variables) -> list[ast.stmt]:
        """A convolution is split only if a kernel takes its second half."""
        while True:
            for found in (self.result.stretches, self.result.used, self.result.stayed, self.halves):
                found.clear()
            statements = self.block(body, variables)
            taken = {step for stretch in self.result.used for step in stretch.statements}
            if taken >= self.halves.keys():
                return statements
            self.unsplit.update(step for half, step in self.halves.items() if half not in taken)

    def block(
        self, body: Sequence[ast.stmt], variables: Variables, later: Sequence[ast.stmt] = ()
    ) -> list[ast.stmt]:
        """`later` are the statements that follow the block."""
        steps = steps_of(body)
        if self.in_full and self.wants_gain:
            steps, halves = convolutions.split_convolutions(steps, variables, self.unsplit)
            self.halves.update(halves)
        # Modules may change their arguments, and a cache is sure to be changed.
        seen = watch_steps(steps, self.globals, {k: _own_copy(v) for k, v in variables.items()})
        statements = list(self._cut(steps, seen, later))
        return joined(statements, kept=[n for used in self.result.used for n in used.arguments])

    def _cut(
        self, steps: list[ast.stmt], seen: Sequence[Moment], later: Sequence[ast.stmt]
    ) -> Iterator[ast.stmt]:
        start = 0
        while start < len(seen):
            stretch, before, end = self._longest([*steps, *later], seen, start)
            if stretch is None or (self.wants_gain and not stretch.gains):
                stretch, before, end = None, [start], start + 1
            for index in before:
                step = steps[index]
                if isinstance(step, ast.If):
                    step = self._branch(step, seen[index], [*steps[index + 1 :], *later])
                else:
                    works = index + 1 == len(seen) or makes_a_tensor(*seen[index : index + 2])
                    alone = Stretch([step], self.globals, seen[index], in_full=self.in_full)
                    _explain(self.result, alone, works)
                yield step
            start = end
            if stretch is None:
                continue
            warning = _warning(_name_of(self.result, stretch, self.op))
            if stretch.targets is None:
                yield from _calls(self.result, stretch, self.op, [])
                if stretch.guards:
                    yield from [warning, *joined([*stretch.statements, *steps[end:]])]
                return
            yield from _calls(self.result, stretch, self.op, [warning, *joined(stretch.statements)])
        yield from steps[start:]

    def _branch(self, step: ast.If, variables: Variables, later: Sequence[ast.stmt]) -> ast.If:
        """The `if` stays, and the branch that the example takes gets the kernels."""
        if value_of(step.test, self.globals, variables):
            return ast.If(step.test, self.block(step.body, variables, later), step.orelse)
        return ast.If(step.test, step.body, self.block(step.orelse, variables, later))

    def _longest(
        self, steps: list[ast.stmt], seen: Sequence[Moment], start: int
    ) -> tuple[Stretch | None, list[int], int]:
        """The best stretch from `start`, its steps that have to run first, and where it ends."""
        best: tuple[Stretch | None, list[int], int] = (None, [], start)
        best_score = (-1, False, False)
        members: list[ast.stmt] = []
        moved: list[int] = []
        outside: dict[str, Any] = {}
        for index in range(start, len(seen)):
            step, read = steps[index], code.names_read([steps[index]])
            known = {name: value for name, value in seen[index].items() if name in read} | outside
            wanted = read_later(steps[index + 1 :])
            stretch = Stretch([*members, step], self.globals, known, wanted, self.in_full)
            try:
                stretch.traced  # noqa: B018
            except NoMatch:
                if not members or not can_go_before(step, seen[index], members):
                    break
                moved.append(index)
                continue
            members, outside = [*members, step], known
            with suppress(NoMatch):
                program = stretch.traced.program
                keeps_shape = all(port.dims == program.main.dims for port in program.outputs)
                saved = stretch.launches_saved + bool(program.pooled)
                score = (saved, keeps_shape, stretch.targets is None)
                if score > best_score and saved >= 0 and stretch.guards is not None:
                    best, best_score = (stretch, list(moved), index + 1), score
            if stretch.targets is None:
                break
        return best


def _explain(result: Rewritten, step: Stretch, works: bool) -> None:
    """Notes why a step stays in PyTorch, if it does any work. Dropout does, in `train()`."""
    (statement,) = step.statements
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call | ast.BinOp)]
    try:
        if not step.traced.recording.launches:
            return
        reason = "a kernel for it would save no launch"
    except NoMatch as refusal:
        reason = refusal.args[0]
    if calls and (works or "random" in reason):
        text = ast.unparse(getattr(calls[0], "func", calls[0]))
        if text == convolutions.HELPER:
            text = ast.unparse(calls[0].args[0])  # type: ignore[union-attr]
            reason = "cuDNN does a convolution well, and a kernel takes over its bias and layout"
        if "attention" in text.lower() and "random" not in reason:
            reason = "attention has kernels of its own"
        result.stayed[reason].append(re.sub(r"_part\d+_", "", text))
