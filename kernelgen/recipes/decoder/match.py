"""Finding out what each child of a layer computes, with the other recipes' matchers."""

import ast
import inspect
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from torch import nn

from ...plan import own_code
from ...plan import stock_code as code
from ...plan.assumptions import relied_on
from ...plan.facts import Facts
from ...plan.names import module_name
from ...plan.probing import NoMatch, agreed
from ...templates.package._support.stock_code import fingerprint
from ...templates.package.decoder import children as runtime
from ...templates.package.decoder.layer_norms import LayerNorm
from ...templates.package.decoder.rms_norms import RmsNorm
from ..mlp.match import match_mlps
from ..norm.match import Norm, match_norms
from . import copies, fusing
from .attention import match_attention
from .gated_norm import match_gated_norm
from .mixer import HAS_FUNCTIONS, match_mixer, with_fused_convolution


@dataclass(frozen=True)
class Part:
    """A module in the layer whose work the kernel does: the arguments of one `describe`."""

    kind: Literal["norm", "mlp", "attention", "block", "mixer", "gated norm", "convolution"]
    cls: type
    how: str  # as code
    skips: tuple[str, ...] = ()
    assumes: dict[str, Any] = field(default_factory=dict)
    method: code.Carried | None = None
    path: str = ""  # in the layer


@dataclass(frozen=True)
class Layer:
    methods: list[code.Carried]  # the forward first
    parts: list[Part]
    joins: int  # how many norms and sums have joined a step


def match_layer(facts: Facts, cls: Any, *, attention: bool = True) -> Layer:
    paths = facts.paths_by_class[cls]
    if not paths[0].rpartition(".")[2].isdigit() or not list(facts.modules[paths[0]].children()):
        raise NoMatch("it isn't a layer of a stack")
    if not facts.calls_of(cls):
        raise NoMatch("the twin never calls it")
    own_code.require_reachable(facts, cls)
    forward = copies.checked(cls, own_code.forward_of(cls))
    functions = [(cls, forward), *_methods(cls, forward)]
    parts = _Matcher(facts, attention).fuse(cls, [function for _, function in functions])
    if not parts:
        raise NoMatch("it calls no norm, attention, mixer or MLP that a kernel computes")
    changed = [(c, f) for c, f in functions if f is forward or _has_ops(f)]
    return Layer(
        [own_code.carry(owner, f, copies.PROVIDED, f.name) for owner, f in changed],
        parts,
        sum(len(fusing.joined(step)) for _, f in functions for step in fusing.steps_in(f)),
    )


def _methods(cls: Any, forward: ast.FunctionDef) -> list[tuple[type, ast.FunctionDef]]:
    """The class's own methods that its forward names, such as BERT's `feed_forward_chunk`."""
    found = []
    for name in sorted({code.own_attribute(node) or "" for node in ast.walk(forward)}):
        if name != "forward" and inspect.isfunction(vars(cls).get(name)):
            with suppress(NoMatch):
                holder = copies.holder_of(cls, name)
                function = copies.checked(holder, own_code.forward_of(holder))
                function.name = name
                found.append((holder, function))
    return found


def _has_ops(function: ast.FunctionDef) -> bool:
    return bool({"run", "normalize"} & code.names_read([function]))


@dataclass
class _Matcher:
    facts: Facts
    attention: bool

    def fuse(self, cls: type, functions: list[ast.FunctionDef]) -> list[Part]:
        """Rewrite these methods of `cls` in place. Returns the parts that they then rely on."""
        called = {
            code.own_attribute(node.func)
            for function in functions
            for node in ast.walk(function)
            if isinstance(node, ast.Call)
        }
        roles: dict[str, fusing.Role] = {}
        inputs: dict[str, str] = {}
        parts: list[Part] = []
        for (name, kind), modules in self._children(cls).items():
            if name not in called:
                continue
            if kind in (nn.Linear, nn.Dropout, nn.Identity):  # which stands for a rate of 0
                roles.setdefault(name, "step" if kind is nn.Linear else "dropout")
            elif found := self._parts(kind, modules, name):
                roles[name] = "norm" if found[0].kind == "norm" else "step"
                inputs[name] = next(iter(inspect.signature(modules[0].forward).parameters), "")
                parts += [replace(p, path=f"{name}.{p.path}".rstrip(".")) for p in found]
        for function in functions:
            fusing.fuse(function, roles, inputs)
        return parts

    def _children(self, cls: type) -> dict[tuple[str, type], list[nn.Module]]:
        """The children of all instances. One name may have several classes, in different layers."""
        found = defaultdict(list)
        for path in self.facts.paths_by_class[cls]:
            for name, child in self.facts.modules[path].named_children():
                if self.facts.calls_of(type(child)):
                    found[name, type(child)].append(child)
        return found

    def _parts(self, cls: type, modules: list[nn.Module], name: str) -> list[Part]:
        """The child's own part, and then those inside it. Empty if it has to be called."""
        if own_code.why_unknown(self.facts, cls):
            return []
        if not list(modules[0].children()):
            with suppress(NoMatch):
                return [self._norm(cls, modules, name)]
            return []
        for match in (self._mixer, self._convolution, self._mlp, self._attention, self._block):
            with suppress(NoMatch):
                return match(cls)
        return []

    def _norm(self, cls: type, modules: list[nn.Module], name: str) -> Part:
        norms = match_norms(modules)
        assumes = relied_on(self.facts, cls, handled=norms[0].handled, named=name)
        return Part(
            "norm", cls, _as_code(agreed([*map(_as_step, norms)], "formula")), assumes=assumes
        )

    def _mlp(self, cls: type) -> list[Part]:
        mlp = match_mlps(self.facts, cls)
        layers = (*mlp.first, mlp.down)
        if mlp.middle or mlp.residual or not mlp.activation or "." in "".join(layers):
            raise NoMatch("it has more steps than projections and an activation")
        rates = tuple(filter(None, (mlp.inner_dropout, mlp.outer_dropout)))
        activation = mlp.activation_attribute or mlp.activation
        how = runtime.Mlp(mlp.first, activation, mlp.down, mlp.gated, rates, mlp.casts)
        stock = self.facts.modules[self.facts.paths_by_class[cls][0]]
        skips = tuple(name for name, _ in stock.named_children() if name not in layers)
        assumes = relied_on(self.facts, cls, handled=mlp.handled)
        return [Part("mlp", cls, _as_code(how), skips, assumes)]

    def _attention(self, cls: type) -> list[Part]:
        if not self.attention:
            raise NoMatch("attention is left as it is")
        found = match_attention(self.facts, cls)
        inside = self.fuse(cls, [found.forward])
        part = _copy("attention", cls, found.forward)
        return [replace(part, skips=found.norms, assumes=found.assumed), *inside]

    def _mixer(self, cls: Any) -> list[Part]:
        found = match_mixer(self.facts, cls)
        how = f"Copy({_as_code(found.how)}.forward, {fingerprint(cls.forward)!r})"
        parts = [Part("mixer", cls, how, (found.how.conv,), found.assumes)]
        with suppress(NoMatch):  # the mixer's kernels can call its norm
            parts += [self._gated_norm(cls, name) for name in filter(None, [found.how.norm])]
        return parts

    def _gated_norm(self, mixer: type, name: str) -> Part:
        norms = [getattr(call.module, name) for call in self.facts.calls_of(mixer)]
        cls, how = type(norms[0]), agreed([*map(match_gated_norm, norms)], "formula")
        assumes = relied_on(self.facts, cls, handled=(how.eps, how.size, how.groups), named=name)
        return Part("gated norm", cls, _as_code(how), assumes=assumes, path=name)

    def _convolution(self, cls: type) -> list[Part]:
        forward, convs = with_fused_convolution(self.facts, cls)
        inside = self.fuse(cls, [forward])
        part = _copy("convolution", cls, forward)
        return [replace(part, skips=convs, assumes=HAS_FUNCTIONS), *inside]

    def _block(self, cls: type) -> list[Part]:
        """A module that holds a norm and a residual sum of the layer, as `BertOutput` does."""
        forward = copies.checked(cls, own_code.forward_of(cls))
        inside = self.fuse(cls, [forward])
        kinds = {part.kind for part in inside}
        adds = any("residual" in fusing.joined(step) for step in fusing.steps_in(forward))
        if not forward.args.args[1:] or not ("block" in kinds or (adds and "norm" in kinds)):
            raise NoMatch("it isn't a part of the layer's residual path")
        return [_copy("block", cls, forward), *inside]


def _as_step(norm: Norm) -> Any:
    eps, rest = norm.eps_attribute or norm.eps, (norm.offset, norm.cast_first, norm.gives)
    if norm.op == "rms_norm":
        return RmsNorm(eps, norm.weight, *rest)
    return LayerNorm(eps, norm.weight, norm.bias, norm.centered, *rest)


def _copy(kind: Any, cls: type, forward: ast.FunctionDef) -> Part:
    name = f"run_{module_name(cls.__name__)}"
    method = own_code.carry(cls, copies.as_step(forward, name), copies.PROVIDED)
    return Part(kind, cls, f"Copy(self.{name}, {method.fingerprint!r})", method=method)


def _as_code(how: Any) -> str:
    defaults = how._field_defaults
    given = [(k, v) for k, v in how._asdict().items() if k not in defaults or v != defaults[k]]
    return f"{type(how).__name__}({', '.join(f'{key}={value!r}' for key, value in given)})"
