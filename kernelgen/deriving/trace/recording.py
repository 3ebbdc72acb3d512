"""What one trace has read from outside, and what it has assumed about that."""

import functools
import inspect
import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...plan.probing import NoMatch
from ...templates.package._support.stock_code import function_name
from ..code import Expr, fresh_name, in_order, inlined
from .axes import leaves, new_dims, same, size_of
from .values import FLAG, INPUT, INTEGER, JOIN, ROUND, Host, Node, Shape, Traced, code_of, node

# The generated files use these names themselves.
RESERVED = frozenset(
    """
    F Optional Tensor args backend batch batches call channel channels col col_block col_blocks
    contiguous convolve_channels_last count ctx dense_rows example expected fall_back float floats
    format gradient gradients grid group groups in_row in_window index inputs kernel mask math maths
    needs_grad nn offset opaque output outputs parts_for pool_windows program promoted reference
    results row row_block row_blocks row_parts row_repeats row_stride rows run scratch self source
    split split_rows splits start take_turn tap tap_strides tensor tensors this_row tl torch
    total_of track_statistics triton tuning unpooled unpooled_sizes use_kernel width
    """.split()  # noqa: SIM905
)
# Starts the name of a variable that holds a part of one of the source's expressions.
TEMPORARY = re.compile(r"^_part\d+_")


@dataclass(frozen=True)
class Leaf:
    """A value that the traced code reads from outside."""

    source: str  # how the caller spells it, such as `self.norm.weight`
    example: Any
    value: Traced | Host


@dataclass(frozen=True)
class Owner:
    """A module or a config, whose attributes become leaves as they are read."""

    thing: Any
    source: str


@dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    owner: Owner


@dataclass
class Recording:
    absent: Collection[str] = ()  # the sources of tensors to trace as None
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # in place of examples'
    training: bool = False  # the mode to trace batch norms in
    leaves: dict[str, Leaf] = field(default_factory=dict)
    guards: list[Expr] = field(default_factory=list)  # tests that held in this trace
    optional: set[str] = field(default_factory=set)  # tensors that the code lets be None
    names: dict[Node, str] = field(default_factory=dict)  # the source's variables
    launches: int = 0  # of eager PyTorch
    steps: set[str] = field(default_factory=set)  # the entries of the table that were used
    # Each batch norm's source, with the batch's mean and variance if it is training.
    statistics: dict[str, tuple[Traced, ...]] = field(default_factory=dict)
    read_a_shape: bool = False
    jumps: bool = False  # a step does, such as a comparison
    _overwritten: set[Node] = field(default_factory=set)
    _read: dict[str, Any] = field(default_factory=dict)

    def read(self, source: str, example: Any) -> Any:
        if source not in self._read:
            self._read[source] = None if source in self.absent else self._entered(source, example)
        return self._read[source]

    def _entered(self, source: str, example: Any) -> Any:
        if isinstance(example, nn.Module) or hasattr(example, "model_type"):
            return Owner(example, source)
        if callable(example):
            return self._function(source, example)
        path = re.findall(r"\w+", TEMPORARY.sub("", source).removeprefix("self.").lower())
        wanted = [path[-1].lstrip("_"), "_".join(path[-2:]), f"input_{path[-1]}"]
        name = fresh_name([n for n in wanted if n.isidentifier()], {*RESERVED, *self.leaves})
        value: Traced | Host = Host(example, Expr(name))
        if isinstance(example, torch.Tensor):
            if example.is_complex() or not example.numel():
                raise NoMatch(f"`{source}` is complex or empty")
            value = Traced(
                node(FLAG if example.dtype == torch.bool else INPUT, detail=name),
                new_dims(self.shapes.get(source, example.shape)),
                frozenset([name if example.is_floating_point() else INTEGER]),
                code=Expr(name),
            )
        self.leaves[name] = Leaf(source, example, value)
        return value

    def _function(self, source: str, function: Any) -> Any:
        """A function in an attribute of the module. Another config may put another there."""
        if inspect.isfunction(function) and function.__closure__:
            raise NoMatch(f"`{source}` is a closure, whose values a layer can't test")
        if (name := function_name(function)) is None:
            raise NoMatch(f"`{source}` is no library's function, so a layer can't recognise it")
        self.guards.append(Expr(f"function_name({source}) == {name!r}"))
        if inspect.ismethod(function):
            owner = self._read.get(source.rpartition(".")[0])
            if not (isinstance(owner, Owner) and owner.thing is function.__self__):
                raise NoMatch(f"`{source}` is a method of another object")
            return Method(function.__func__, owner)
        return function

    @property
    def tensors(self) -> dict[str, Traced]:
        found = self.leaves.items()
        return {name: leaf.value for name, leaf in found if isinstance(leaf.value, Traced)}

    def note_optional(self, value: Traced) -> None:
        self.optional |= {name for name, tensor in self.tensors.items() if tensor is value}

    def overwrite(self, old: Traced) -> None:
        """An in-place step is traced as one that isn't. That is the same if `old` is then dead."""
        if _storage(old.node).op in (INPUT, FLAG):
            raise NoMatch("it overwrites a tensor that other code can see")
        self._overwritten.add(_storage(old.node))

    def require_intact(self, *values: Any) -> None:
        if any(isinstance(v, Traced) and _storage(v.node) in self._overwritten for v in values):
            raise NoMatch("it reads a tensor that it has overwritten under another name")

    def truth(self, value: Any) -> bool:
        """Takes the branch that the example takes, and guards it."""
        if isinstance(value, Traced):
            raise NoMatch("it branches on a tensor's values")
        if isinstance(value, Host):
            leaf = self.leaves.get(value.code.template)
            if leaf and leaf.source.endswith(".training"):
                raise NoMatch("it does something else in train()")
            self.guards.append(value.code if value.value else _negation(value.code))
            return bool(value.value)
        return bool(value)

    def fixed(self, value: Any) -> Any:
        """The example's value, for a setting that the kernel has built in. It is guarded."""
        if isinstance(value, tuple | list):
            return tuple(map(self.fixed, value))
        if not isinstance(value, Host):
            return value
        if value.from_shape or value.dtype or isinstance(value.value, torch.dtype):
            raise NoMatch(f"it would need `{inlined(value.code)}` to be a constant")
        if isinstance(value.value, bool):
            return self.truth(value)
        relation = "is" if value.value is None else "=="
        literal = inlined(code_of(value.value))
        subject = "tuple({0})" if isinstance(value.value, list) else "{0}"
        self.guards.append(Expr(f"{subject} {relation} {literal}", (value.code,)))
        return value.value

    def conditions(self, variables: Mapping[str, str] | None = None) -> list[str]:
        return list(dict.fromkeys(on_host(guard, variables) for guard in self.guards))

    def shape_of(self, x: Traced) -> Shape:
        self.read_a_shape = True
        shape = Shape(self._size(x, index) for index in range(-len(x.dims), 0))
        shape.tensor = self._input_like(x)
        return shape

    def rank_of(self, x: Traced) -> Host:
        return Host(len(x.dims), Expr("{0}.ndim", (code_of(self._input_like(x)),), hint="rank"))

    def dtype_of(self, x: Traced) -> Host:
        like = next((tensor for tensor in self.tensors.values() if tensor.dtype == x.dtype), x)
        known = [self.leaves[m].example.dtype if isinstance(m, str) else m for m in x.dtype]
        example = functools.reduce(
            torch.promote_types, [d for d in known if isinstance(d, torch.dtype)], torch.bool
        )
        return Host(example, Expr("{0}.dtype", (code_of(like),), hint="dtype"), dtype=x.dtype)

    def device_of(self, x: Traced) -> Host:
        code = Expr("{0}.device", (code_of(self.inputs_of(x)[0]),), hint="device")
        return Host(torch.device("cpu"), code)

    def require_on(self, device: Host, x: Traced) -> None:
        for tensor in self.inputs_of(x):
            test = Expr("{0} == {1}", (self.device_of(tensor).code, device.code))
            if inlined(test.args[0]) != inlined(test.args[1]):
                self.guards.append(test)

    def inputs_of(self, x: Traced) -> list[Traced]:
        """Those with most dimensions come first, as one with none may stay on the CPU."""
        read = {expr.template for expr in in_order([code_of(x)], Expr.used)}
        found = [tensor for name, tensor in self.tensors.items() if name in read]
        return sorted(found, key=lambda tensor: -len(tensor.dims))

    def _input_like(self, x: Traced) -> Traced:
        """Shapes are read from an input where possible, as the launcher has only the inputs."""
        tensors = self.tensors.values()
        return x if x in tensors else next((t for t in tensors if same(t.dims, x.dims)), x)

    def _size(self, x: Traced, index: int) -> Host:
        dim, like = x.dims[index], self._input_like(x)
        code = Expr(f"{{0}}.shape[{index}]", (code_of(like),), hint="size")
        if like not in self.tensors.values() and dim:
            for tensor in reversed(self.tensors.values()):
                for place, other in enumerate(tensor.dims, -len(tensor.dims)):
                    if leaves(other) == leaves(dim):
                        code = Expr(f"{{0}}.shape[{place}]", (code_of(tensor),), hint="size")
            if len(leaves(dim)) == 1 and leaves(dim)[0].stated:
                code = leaves(dim)[0].stated[0]
        return Host(size_of(dim), code, from_shape=True, dim=dim)


def _storage(value: Node) -> Node:
    """A cast may return its argument itself. Views share their node already."""
    is_alias = value.op in (ROUND, JOIN) or value.op.name == "detach"
    return _storage(value.args[0]) if is_alias else value


def computed(template: str, function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, as a `Host` if any operand is one."""
    if any(isinstance(value, Traced) for value in _flat(operands)):
        raise NoMatch("it makes a Python value of a tensor")
    hosts = [value for value in _flat(operands) if isinstance(value, Host)]
    try:
        result = function(*map(_example, operands))
    except (TypeError, ValueError, ArithmeticError, LookupError, AttributeError) as error:
        raise NoMatch(f"it raises {type(error).__name__}: {error}") from None
    if not hosts:
        return result
    code = Expr(template, tuple(map(code_of, operands)), hint="factor")
    return Host(result, code, any(h.from_shape for h in hosts) and not isinstance(result, bool))


def on_host(expr: Expr, variables: Mapping[str, str] | None = None) -> str:
    """The text of a value that has to be known before the kernel runs."""
    if _needs_a_result(expr):
        raise NoMatch("it depends on the shape or the dtype of an intermediate result")
    return inlined(expr, variables)


def _needs_a_result(expr: Expr) -> bool:
    return bool(expr.maths) or any(map(_needs_a_result, expr.args))


def _negation(test: Expr) -> Expr:
    for a, b in (("is", "is not"), ("==", "!="), ("in", "not in")):
        opposites = {f"{{0}} {a} {{1}}": f"{{0}} {b} {{1}}", f"{{0}} {b} {{1}}": f"{{0}} {a} {{1}}"}
        if test.template in opposites:
            return Expr(opposites[test.template], test.args)
    return Expr("not {0}", (test,))


def _flat(values: Any) -> list[Any]:
    nested = isinstance(values, tuple | list)
    return [item for value in values for item in _flat(value)] if nested else [values]


def _example(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_example, value))
    return value.value if isinstance(value, Host) else value


# Functions of Python values alone, with how a reference spells each.
PURE: dict[Any, str] = {
    **{f: f"math.{name}" for name, f in vars(math).items() if inspect.isbuiltin(f)},
    **{f: f.__name__ for f in (abs, bool, float, int, len, max, min, round)},
    torch.finfo: "torch.finfo",
}
