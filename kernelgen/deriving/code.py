"""Expressions as a graph of source text, and listing such a graph as readable statements."""

import ast
import difflib
import itertools
import keyword
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

T = TypeVar("T")

LONGEST_INLINE = 64  # a longer subexpression gets a statement of its own
VAGUE = ("value", "summed", "difference", "product", "ratio", "negated")  # names that say little
_ACCUMULATING = ("{0} + {1}", "{0} - {1}")


@dataclass(eq=False)
class Expr:
    template: str  # "{0} * {1}". With no arguments, it is a variable or a literal.
    args: tuple["Expr", ...] = ()
    name: str = ""  # its variable in the source, if it has one
    hint: str = "value"  # a name for it, in case it needs one
    maths: str = ""  # for a tensor operation, its template in a formula
    stands_alone: bool = False  # it reads best as a statement, however short
    gradient_of: "Expr | None" = None
    serial: int = field(default_factory=itertools.count().__next__)  # keeps the source's order

    def used(self) -> list["Expr"]:
        """The arguments, once for each time that the template mentions them."""
        return [self.args[int(n)] for n in re.findall(r"\{(\d+)\}", self.template) if self.args]

    def text(self, spell: Callable[["Expr"], str]) -> str:
        if not self.args:
            return self.template
        used = self.used()
        return tidied(
            self.template.format(*(f"({spell(a)})" if a in used else "" for a in self.args))
        )


def name_operands(operands: Sequence[Expr], roles: Sequence[str]) -> None:
    for operand, role in zip(operands, roles, strict=False):
        if operand.args and (operand.hint in VAGUE or operand.template == "{0} * {1}"):
            operand.hint = role


def tidied(expression: str) -> str:
    """Without needless parentheses."""
    return ast.unparse(ast.parse(expression, mode="eval"))


def inlined(expr: Expr, variables: Mapping[str, str] | None = None) -> str:
    """One expression, with each variable spelt as `variables` says."""
    if not expr.args:
        return (variables or {}).get(expr.template, expr.template)
    return expr.text(lambda arg: inlined(arg, variables))


def in_order(roots: Iterable[T], arguments: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that `roots` depend on, each after its arguments."""
    found: dict[T, None] = {}

    def visit(item: T) -> None:
        if item not in found:
            for argument in arguments(item):
                visit(argument)
            found[item] = None

    for root in roots:
        visit(root)
    return list(found)


def fresh_name(wanted: Sequence[str], taken: Collection[str]) -> str:
    """The first of `wanted` that is free, or else the last with a number."""
    numbered = (f"{wanted[-1]}_{number}" for number in itertools.count(2))
    names = itertools.chain(wanted, numbered)
    return next(n for n in names if n and n not in taken and not keyword.iskeyword(n))


def listing(
    results: Sequence[Expr],
    reserved: Collection[str],
    for_results: Collection[str] = (),
) -> tuple[list[str], list[str]]:
    """Assignments that compute `results`, and the text of each result after them.

    A value gets a statement if the source named it, if it is used twice, or if it is long. A name
    is used again as the source does, unless `for_results` keeps some for the results alone.
    """
    order = sorted(in_order(results, Expr.used), key=lambda expr: expr.serial)
    uses = Counter([*results, *(arg for expr in order for arg in expr.used())])

    stated: list[Expr] = []
    rough: dict[Expr, str] = {}  # the text before names are final, to measure its length
    for expr in order:
        if not expr.args:
            rough[expr] = expr.template
            continue
        while len(expr.text(rough.__getitem__)) > LONGEST_INLINE + 16:
            parts = [arg for arg in expr.used() if arg.args and arg not in stated]
            if not parts or len(rough[longest := max(parts, key=lambda a: len(rough[a]))]) < 30:
                break
            stated.append(longest)
            rough[longest] = longest.hint
        rough[expr] = expr.text(rough.__getitem__)
        of = expr.gradient_of
        is_named = expr.name or (of and (of.name or of in stated))
        if is_named or uses[expr] > 1 or expr.stands_alone:
            stated.append(expr)
            rough[expr] = expr.name or expr.hint
    stated.sort(key=order.index)
    # A long sum is added up in one variable.
    continued = {
        part: expr
        for expr in stated
        if (part := _first_part(expr, stated)) and uses[part] == 1 and not part.name
    }

    def variables_in(expr: Expr) -> list[Expr]:
        return [expr] if expr in stated or not expr.args else variables_under(expr)

    def variables_under(expr: Expr) -> list[Expr]:
        return [variable for arg in expr.used() for variable in variables_in(arg)]

    last_use = {v: index for index, expr in enumerate(stated) for v in variables_under(expr)}
    last_use |= {v: len(stated) for result in results for v in variables_in(result)}
    names = {expr: expr.template for expr in order if not expr.args}

    def spell(expr: Expr) -> str:
        return names.get(expr) or expr.text(spell)

    lines = []
    for index, expr in enumerate(stated):
        value = expr.text(spell)
        if expr in continued.values():
            names[expr] = next(names[part] for part in continued if continued[part] is expr)
        else:
            whole = expr
            while whole in continued:
                whole = continued[whole]
            live = {n for holder, n in names.items() if last_use.get(holder, -1) > index}
            taken = {*reserved, *names.values(), *(() if whole in results else for_results)}
            if not for_results and whole.name and whole.name not in {*reserved, *live}:
                taken.discard(whole.name)
            names[expr] = fresh_name(_names_for(whole, names), taken)
        if names[expr] != value:
            lines.append(f"{names[expr]} = {value}")
    return lines, [spell(result) for result in results]


def _first_part(total: Expr, stated: Collection[Expr]) -> Expr | None:
    if total.template not in _ACCUMULATING or total.args[0].template not in _ACCUMULATING:
        return None
    return total.args[0] if total.args[0] in stated else _first_part(total.args[0], stated)


def _names_for(expr: Expr, names: Mapping[Expr, str]) -> list[str]:
    if of := expr.gradient_of:
        values = [names[of]] if of in names else _names_for(of, names)
        return [expr.name, *(f"d_{name}" for name in values if name)]
    is_vague = expr.hint in VAGUE or expr.hint.endswith(f"_{expr.name}")
    return [expr.name, f"new_{expr.name}" if expr.name and is_vague else expr.hint]


def split_invariant(lines: Sequence[str], loads: Sequence[str]) -> tuple[list[str], list[str]]:
    """The assignments that can go before a loop, and those that depend on its `loads`."""
    targets = Counter(line.partition(" = ")[0] for line in lines)
    varying = {load.partition(" = ")[0] for load in loads}
    varying |= {name for name, count in targets.items() if count > 1}
    once, each = [], []
    for line in lines:
        if varying.isdisjoint(re.findall(r"\w+", line)):
            once.append(line)
        else:
            varying.add(line.partition(" = ")[0])
            each.append(line)
    return once, each


def augmented(line: str) -> str:
    """`x *= y` for `x = x * y`. In Triton it is the same, where PyTorch would work in place."""
    match ast.parse(line).body[0]:
        case ast.Assign(targets=[ast.Name(id=name) as target], value=ast.BinOp() as value):
            if ast.unparse(value.left) == name:
                return ast.unparse(ast.AugAssign(target, value.op, value.right))
    return line


def branched(variants: Mapping[frozenset[str], list[str]], test: str = "{} is {}") -> list[str]:
    """One list of lines that does what each variant does.

    A variant's key names the optional arguments that are None in it. Lines that only some variants
    have go under an `if`, so every path through the result is exactly one of the variants.
    """
    optional = sorted({name for absent in variants for name in absent})
    if not optional:
        return variants[frozenset()]
    name = optional[0]
    given = branched({k: v for k, v in variants.items() if name not in k}, test)
    absent = branched({k - {name}: v for k, v in variants.items() if name in k}, test)
    ours, theirs = _statements(given), _statements(absent)

    def block(header: str, statements: list[str]) -> list[str]:
        return [header, *(f"    {line}" for s in statements for line in s.split("\n"))]

    lines = []
    for tag, a, b, c, d in difflib.SequenceMatcher(None, ours, theirs, False).get_opcodes():
        if tag == "equal":
            lines += [line for statement in ours[a:b] for line in statement.split("\n")]
        elif tag == "insert":
            lines += block(f"if {test.format(name, 'None')}:", theirs[c:d])
        else:
            lines += block(f"if {test.format(name, 'not None')}:", ours[a:b])
            lines += block("else:", theirs[c:d]) if tag == "replace" else []
    return lines


def _statements(lines: list[str]) -> list[str]:
    """An `if` with its branches is one statement."""
    return re.split(r"\n(?! |else:)", "\n".join(lines)) if lines else []
