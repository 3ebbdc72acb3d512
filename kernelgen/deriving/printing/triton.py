"""A graph's nodes as Triton expressions on float32 tiles."""

import math
from collections.abc import Collection, Mapping, Sequence

from ..code import VAGUE, Expr, fresh_name, in_order, name_operands
from ..trace.recording import RESERVED, Recording, on_host
from ..trace.values import AUTOCAST, CONSTANT, FLAG, INPUT, JOIN, ROUND, SCALAR, WIDTH, DType, Node
from .passes import Slots


class Scalars:
    """The numbers that a launcher computes in Python and passes to its kernel."""

    def __init__(self, taken: Collection[str]) -> None:
        self.names: dict[str, str] = {}  # by the Python expression
        self._taken = taken

    def name_of(self, code: Expr) -> str:
        text = on_host(code)
        if text not in self.names:
            taken = {*RESERVED, *self._taken, *self.names.values()}
            self.names[text] = fresh_name([code.name, code.hint], taken) if code.args else text
        return self.names[text]


class Expressions:
    def __init__(
        self,
        recording: Recording,
        scalars: Scalars,
        *,
        slots: Slots | None = None,
        rounds: bool = False,
        width: str = "",
    ) -> None:
        """Casts take their dtype from a kernel's pointers, so a device function can't round.

        A kernel whose programs may share a row has `slots`.
        """
        self._names, self._scalars = recording.names, scalars
        self._slots, self._rounds, self._width = slots, rounds, width
        self._dtypes: dict[DType, Expr] = {}
        self._printed: dict[Node, Expr] = {}

    def __call__(self, node: Node) -> Expr:
        if node not in self._printed:
            expr = self._printed[node] = self._expression(node)
            if expr.args and not expr.name:
                expr.name = self._names.get(node, "")
        return self._printed[node]

    def gradients(
        self, results: Sequence[Node], gradients: Mapping[Node, Node], inputs: Sequence[Node]
    ) -> list[Expr]:
        """The gradients of `inputs`. The forward values come first, and give them their names."""
        forward = set(in_order(map(self, results), Expr.used))
        found = [self(gradients[node]) for node in inputs]
        is_gradient = set(map(self, gradients.values())).__contains__
        for expr in set(in_order(found, Expr.used)) - forward:
            if expr.hint in (*VAGUE, "scaled", "gated", "normalized"):
                expr.hint = "term"
            elif expr.hint == "mean":
                terms = expr.args[0].args[:1]
                is_product = any(t.template == "{0} * {1}" and not is_gradient(t) for t in terms)
                expr.hint = "projection" if is_product else "mean_gradient"
        for node, expr in zip(inputs, found, strict=True):
            expr.name = expr.name or f"d_{node.detail}"
        for value, gradient in gradients.items():
            if self(gradient) not in forward and not self(gradient).gradient_of:
                self(gradient).gradient_of = self(value)
        return found

    def _expression(self, node: Node) -> Expr:
        if self._slots and (shared := self._slots.take(node)):
            template, operands = shared
            hint = next((kind for kind in ("squares", "exps") if kind in template), node.op.hint)
            return Expr(template, tuple(map(self, operands)), hint=hint)
        op, args = node.op, tuple(map(self, node.args))
        if op in (INPUT, FLAG):
            return Expr(node.detail, hint=node.detail)
        if op is SCALAR:
            return Expr(self._scalars.name_of(node.detail))
        if op is CONSTANT:
            finite = math.isfinite(node.detail)
            return Expr(repr(node.detail) if finite else f'float("{node.detail}")')
        if op is WIDTH:
            return Expr(self._width)
        if op is ROUND:
            if not self._rounds:
                return args[0]
            is_number = not any(step.op is INPUT for step in in_order([node], lambda n: n.args))
            cast = "tl.cast({0}, {1})" if is_number else "{0}.to({1})"
            return Expr(f"{cast}.to(tl.float32)", (*args, self._dtype(node.detail)), hint=op.hint)
        if op.triton == "{0}" and op is not JOIN:
            return args[0]
        name_operands(args, op.roles)
        hint = self._hint(node, args)
        return Expr(op.triton, args, hint=hint, stands_alone=hint == "mean")

    def _hint(self, node: Node, args: tuple[Expr, ...]) -> str:
        kinds = {arg.op.name for arg in node.args}
        if node.op.name == "mul" and "rsqrt" in kinds:
            return "normalized"
        if node.op.name == "mul" and "activated" in (arg.hint for arg in args):
            return "gated"
        if node.op.name == "mul" and all(arg.op is INPUT for arg in node.args):
            return "_".join(arg.template for arg in args)
        if node.op.name == "mul" and any(arg.op is INPUT for arg in node.args):
            return "scaled"
        if node.op.name == "rsqrt" and node.args[0].op.name == "add":
            for term in args[0].args:
                term.hint = "variance" if term.hint == "mean" else term.hint
        if node.op.name == "div" and node.args[1].op is WIDTH:
            return "mean"
        if node.op.name == "sub" and args[1].hint == "mean":
            return "centered"
        subject = args[0].name or args[0].hint
        return node.op.hint or f"{node.op.name}_{subject or 'value'}"

    def _dtype(self, dtype: DType) -> Expr:
        """Different dtypes promote to float32, and then nothing is rounded."""
        if dtype not in self._dtypes:
            members = sorted(dtype - {AUTOCAST}, key=str)
            kinds = [
                f"{m}_ptr.dtype.element_ty" if isinstance(m, str) else str(m).replace("torch", "tl")
                for m in members
            ]
            test = " and ".join(f"{{0}} == {kind}" for kind in kinds[1:])
            template = f"{{0}} if {test} else tl.float32" if test else "{0}"
            name = "input_dtype" if any(isinstance(m, str) for m in members) else ""
            self._dtypes[dtype] = Expr(template, (Expr(kinds[0]),), name, hint="dtype")
        return self._dtypes[dtype]
