"""Rewriting a forward, so that norms and residual sums join the calls beside them.

`self.mlp(x)` becomes the step `run(self.mlp, Around(), x)`. Whatever is done to that step's input
or output, and to nothing else, then moves into its `Around`. Every other statement stays as it is.
"""

import ast
import copy
from collections.abc import Mapping
from typing import Any, Literal

from ...plan import stock_code as code

Role = Literal["norm", "step", "dropout"]

_AFTER = ("post_norm", "dropout", "gain", "residual")  # in the order that they run


def fuse(function: ast.FunctionDef, roles: Mapping[str, Role], inputs: Mapping[str, str]) -> None:
    """`roles` are those of the children. `inputs` names a step's first parameter."""
    _Fuser(roles, inputs).fuse(function)


def steps_in(node: ast.AST) -> list[ast.Call]:
    return [inner for inner in ast.walk(node) if isinstance(inner, ast.Call) and is_step(inner)]


def is_step(node: ast.AST) -> bool:
    return is_call_of(node, "run")


def is_call_of(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def joined(step: Any) -> list[str]:
    """What a step has taken in so far."""
    return [keyword.arg for keyword in step.args[1].keywords]


def reads_of(name: str, node: ast.AST) -> list[ast.Name]:
    return [inner for inner in ast.walk(node) if _is_read(inner, name)]  # type: ignore[misc]


class _Fuser:
    def __init__(self, roles: Mapping[str, Role], inputs: Mapping[str, str]) -> None:
        self.roles, self.inputs = roles, inputs

    def fuse(self, function: ast.FunctionDef) -> None:
        code.rewrite(function, self._as_op)
        code.rewrite(function, lambda node: self._with_after(node) or self._with_norm(node))
        # A nested function may read a variable at any later time.
        nested = (ast.FunctionDef, ast.Lambda, ast.GeneratorExp)
        inner = [n for line in function.body for n in ast.walk(line) if isinstance(n, nested)]
        self.captured = code.names_read(inner)
        self._fuse_block(function.body, set())

    def _role(self, node: ast.AST) -> Role | None:
        return self.roles.get(code.own_attribute(node) or "")

    def _as_op(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Call) and self._role(node.func) == "step":
            arguments = [node.func, code.expression("Around()"), *node.args]
            return ast.Call(ast.Name("run", ast.Load()), arguments, node.keywords)
        if isinstance(node, ast.Call) and self._role(node.func) == "norm" and _takes_one(node):
            return ast.Call(ast.Name("normalize", ast.Load()), [node.args[0], node.func], [])
        return None

    def _after(self, node: ast.AST) -> list[tuple[ast.expr, str, ast.expr]]:
        """Each way to read `node` as one of `_AFTER`: on what, which one, and with what."""
        match node:
            case ast.Call(func=ast.Name(id="normalize"), args=[inner, norm]):
                return [(inner, "post_norm", norm)]
            case ast.Call(func=child) if self._role(child) == "dropout" and _takes_one(node):
                return [(node.args[0], "dropout", child)]
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                pairs = (left, right), (right, left)
                return [(a, "gain", b) for a, b in pairs if code.own_attribute(b)]
            case ast.BinOp(left=left, op=ast.Add(), right=right):
                pairs = (right, left), (left, right)
                return [(a, "residual", b) for a, b in pairs if isinstance(b, ast.Name)]
        return []

    def _with_after(self, node: ast.AST) -> ast.expr | None:
        for inner, kind, value in self._after(node):
            if is_step(inner) and _join(inner, kind, value):
                return inner
        return None

    def _input(self, step: Any) -> ast.expr | None:
        if step.args[2:]:
            return step.args[2]
        wanted = self.inputs.get(code.own_attribute(step.args[0]) or "")
        return step.keywords[0].value if step.keywords and step.keywords[0].arg == wanted else None

    def _with_norm(self, node: Any) -> ast.expr | None:
        given: Any = self._input(node) if is_step(node) else None
        if not is_call_of(given, "normalize") or "norm" in joined(node):
            return None
        x, norm = given.args
        node.args[1].keywords.insert(0, ast.keyword("norm", norm))
        code.rewrite(node, lambda inner: x if inner is given else None)
        return node

    def _fuse_block(self, lines: list[ast.stmt], live: set[str]) -> None:
        """`live` are the variables that are read after the block."""
        index = 0
        while index < len(lines) - 1:
            first, second = lines[index : index + 2]
            later = _live_before(lines[index + 2 :], live)
            merged = self._merged(first, second, later) or self._in_branches(first, second, later)
            if merged is None:
                index += 1
            else:
                lines[index : index + 2] = merged
                index = max(0, index - 1)
        for index, line in enumerate(lines):
            if isinstance(line, ast.If):
                later = _live_before(lines[index + 1 :], live)
                self._fuse_block(line.body, later)
                self._fuse_block(line.orelse, later)

    def _in_branches(self, first: Any, second: Any, later: set[str]) -> list[ast.stmt] | None:
        """An `if`, with the statement before or after it in each branch, if one can merge it."""
        is_before = isinstance(second, ast.If)
        line, choice = (first, second) if is_before else (second, first)
        if not (_is_assignment(line) and isinstance(choice, ast.If)):
            return None
        choice = copy.deepcopy(choice)
        tests = [node.test for node in ast.walk(choice) if isinstance(node, ast.If)]
        if is_before and _assigned(line) & code.names_read(tests):
            return None
        gains = False
        for body in _branches(choice):
            if not body:
                return None
            place = slice(0, 1) if is_before else slice(-1, None)
            pair = [copy.deepcopy(line), body[0]] if is_before else [body[-1], copy.deepcopy(line)]
            merged = self._merged(
                pair[0], pair[1], _live_before(body[1:], later) if is_before else later
            )
            body[place], gains = merged or pair, gains or bool(merged)
        return [choice] if gains else None

    def _merged(self, first: Any, second: Any, later: set[str]) -> list[ast.stmt] | None:
        """The two statements, with work moved from one into a step in the other."""
        if not (_is_assignment(first) and (_is_assignment(second) or type(second) is ast.Return)):
            return None
        target = first.targets[0]
        passed = target.elts[0] if isinstance(target, ast.Tuple) else target
        if not isinstance(passed, ast.Name) or passed.id in self.captured:
            return None
        name = passed.id
        if [ast.unparse(other) for other in getattr(target, "elts", ())].count(name) > 1:
            return None
        if len(reads_of(name, second)) != 1 or name in later - _assigned(second):
            return None
        first, second = copy.deepcopy((first, second))
        if is_step(first.value):
            return self._merged_after(first, second, name)
        if is_call_of(first.value, "normalize") and passed is target:
            return self._merged_norm(first.value, second, name)
        return None

    def _merged_after(self, first: Any, second: Any, name: str) -> list[ast.stmt] | None:
        found = [
            (node, inner, kind, value)
            for node in ast.walk(second)
            for inner, kind, value in self._after(node)
            if _is_read(inner, name) and not code.names_read([value]) & code.names_written([first])
        ]
        conditional = any(isinstance(node, ast.IfExp | ast.BoolOp) for node in ast.walk(second))
        if not found or conditional or not _join(first.value, *found[0][2:]):
            return None
        outer, inner = found[0][:2]
        code.rewrite(second, lambda node: inner if node is outer else None)
        if second.value is not inner or not _is_assignment(second):
            return [first, second]
        (target,) = second.targets  # all that is left is `target = name`
        if not isinstance(target, ast.Name) or target.id in code.names_written([first]) - {name}:
            return [first, second]
        if isinstance(first.targets[0], ast.Tuple):
            first.targets[0].elts[0] = target
        else:
            first.targets[0] = target
        return [first]

    def _merged_norm(self, norm: Any, second: Any, name: str) -> list[ast.stmt] | None:
        step = second.value
        given = self._input(step) if step is not None and is_step(step) else None
        if not _is_read(given, name):
            return None
        before = []
        if not isinstance(norm.args[0], ast.Name):  # such as a cast, which keeps its turn
            before = [code.statement(f"{name} = {ast.unparse(norm.args[0])}")]
            norm.args[0] = code.expression(name)
        code.rewrite(step, lambda node: norm if node is given else None)
        return [*before, second] if self._with_norm(step) else None


def _join(step: Any, kind: str, value: ast.expr) -> bool:
    if set(joined(step)) & set(_AFTER[_AFTER.index(kind) :]):
        return False
    step.args[1].keywords.append(ast.keyword(kind, value))
    return True


def _branches(choice: ast.If) -> list[list[ast.stmt]]:
    match choice.orelse:
        case [ast.If() as otherwise]:
            return [choice.body, *_branches(otherwise)]
    return [choice.body, choice.orelse]


def _live_before(lines: list[ast.stmt], live: set[str]) -> set[str]:
    for line in reversed(lines):
        if isinstance(line, ast.If):
            branches = _live_before(line.body, live) | _live_before(line.orelse, live)
            live = branches | code.names_read([line.test])
        else:
            live = (live - _assigned(line)) | code.names_read([line])
    return live


def _assigned(line: ast.stmt) -> set[str]:
    return code.names_written(line.targets) if isinstance(line, ast.Assign) else set()


def _is_assignment(line: ast.stmt) -> bool:
    return isinstance(line, ast.Assign) and len(line.targets) == 1


def _is_read(node: ast.AST | None, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)


def _takes_one(call: ast.Call) -> bool:
    return len(call.args) == 1 and not call.keywords and not isinstance(call.args[0], ast.Starred)
