"""Finds sibling modules that can be fused: each one's output is used only by the next."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ..core.card import Key
from ..core.errors import Refused
from ..model import Call, main_output
from .facts import Facts, pattern_of
from .probing import close, seeded


@dataclass(frozen=True)
class Chain:
    parent: str  # a pattern, such as model.layers.*
    parent_class: type
    names: tuple[str, ...]  # in the order that they run
    classes: tuple[type, ...]
    # The child whose place the Layout takes. The others become `nn.Identity()`, which takes one
    # positional argument, so a child that is called with more has to be this one.
    host: str
    takes_more: bool

    @property
    def key_order(self) -> list[str]:
        return sorted(self.names, key=lambda name: name != self.host)

    def key(self) -> Key:
        labels = dict(zip(self.names, map(label, self.classes), strict=True))
        return tuple((labels[name], f"{self.parent}.{name}") for name in self.key_order)

    def selectors(self) -> list[str]:
        return [f"{label(c)}:*.{n}" for c, n in zip(self.classes, self.names, strict=True)]


def label(cls: type) -> str:
    """`RMSNorm` for `Qwen3RMSNorm`."""
    kinds = ("RMSNorm", "LayerNorm", "MLP", "Attention")
    return next((kind for kind in kinds if cls.__name__.endswith(kind)), cls.__name__)


def find_chain(facts: Facts, parent: str, names: Sequence[str]) -> Chain:
    """The chain that these children of `parent` form in every layer. Raises `Refused` if none."""

    def refuse(reason: str, fix: str = "") -> Refused:
        scan = f"See what can be fused: {facts.scan_command}"
        joined = " with ".join(names)
        return Refused(f"Can't fuse {joined} in {facts.model_type}: {reason}.", fix or scan)

    parent_class, classes = _classes(facts, parent, names, refuse)
    runs = list(_runs(facts, parent_class))
    if not runs:
        raise refuse("they don't run on the twin's inputs, so their order can't be seen")
    order: tuple[str, ...] = ()
    takes_more = set()
    for calls in runs:
        ours = [call for call in calls if _name(call) in names]
        order = order or tuple(map(_name, ours))
        if sorted(order) != sorted(names) or tuple(map(_name, ours)) != order:
            raise refuse("they don't each run once in every layer")
        for before, after in pairwise(ours):
            if not _feeds(before, after):
                raise refuse(*_real_feed(facts, calls, before, after))
        takes_more |= {_name(call) for call in ours if call.kwargs or len(call.args) != 1}
    if len(takes_more) > 1:
        raise refuse(f"{' and '.join(sorted(takes_more))} each take more than one tensor")

    host = min(takes_more, default=order[0])
    ordered = tuple(classes[name] for name in order)
    chain = Chain(parent, parent_class, order, ordered, host, bool(takes_more))
    if not _survives_fusing(facts, chain):
        raise refuse(f"the layer also uses what passes between them, as {order[0]}'s output")
    return chain


def calls_in(facts: Facts, chain: Chain) -> list[Call]:
    """The first call of each of the chain's modules, in one layer."""
    return [call for call in next(_runs(facts, chain.parent_class)) if _name(call) in chain.names]


def feeding_pairs(facts: Facts) -> list[tuple[str, str, str]]:
    """(parent, first, second) wherever one sibling's output is another's input."""
    pairs = []
    for parent in dict.fromkeys(type(call.module) for call in facts.calls):
        for calls in _runs(facts, parent):
            for index, after in enumerate(calls):
                if before := next((c for c in reversed(calls[:index]) if _feeds(c, after)), None):
                    home = pattern_of(after.path.rpartition(".")[0])
                    pairs.append((home, _name(before), _name(after)))
    return list(dict.fromkeys(pairs))


def first_parameter(cls: Any) -> str:
    """The name of the input in `cls.forward`, which a caller may use as a keyword."""
    return list(inspect.signature(cls.forward).parameters)[1]


def _classes(
    facts: Facts, parent: str, names: Sequence[str], refuse: Callable[..., Refused]
) -> tuple[type, dict[str, type]]:
    parents = {type(m) for path, m in facts.modules.items() if pattern_of(path) == parent}
    if not parents:
        raise refuse("Transformers can't patch the model's own class")
    if len(parents) > 1:
        raise refuse(f"its layers are of several classes ({_listed(parents)})")
    (parent_class,) = parents
    layers = [facts.modules[path] for path in facts.paths_by_class[parent_class]]
    classes = {}
    for name in names:
        found = {type(getattr(layer, name, None)) for layer in layers}
        if type(None) in found:
            raise refuse(f"some of its {parent_class.__name__} layers have no {name}")
        if len(found) > 1:
            raise refuse(f"{name} differs from layer to layer ({_listed(found)})")
        (classes[name],) = found
    return parent_class, classes


def _runs(facts: Facts, parent_class: type) -> Iterator[list[Call]]:
    """The calls to a parent's children: one list for each call of a `parent_class` module."""
    for index, call in enumerate(facts.calls):
        if type(call.module) is parent_class:
            children = []
            for later in facts.calls[index + 1 :]:
                if later.path == call.path:
                    break
                if later.path.rpartition(".")[0] == call.path:
                    children.append(later)
            yield children


def _feeds(before: Call, after: Call) -> bool:
    given, output = first_input(after), before.output
    both = isinstance(given, torch.Tensor) and isinstance(output, torch.Tensor)
    return both and (given is output or torch.equal(given, output))


def _real_feed(facts: Facts, calls: list[Call], before: Call, after: Call) -> tuple[str, str]:
    """Why `before`'s output isn't `after`'s input, and a command that fuses the right pair."""
    position = [id(call) for call in calls].index
    sources = [call for call in calls[: position(id(after))] if _feeds(call, after)]
    targets = [call for call in calls[position(id(before)) + 1 :] if _feeds(before, call)]
    if sources:
        reason, pair = (
            f"{_name(after)}'s input comes from {_name(sources[-1])}",
            [sources[-1], after],
        )
    elif targets:
        reason, pair = f"{_name(before)}'s output goes to {_name(targets[0])}", [before, targets[0]]
    else:
        return f"{_name(after)}'s input isn't {_name(before)}'s output", ""
    selectors = [f"{label(type(call.module))}:*.{_name(call)}" for call in pair]
    return reason, f"Try: {facts.command('fuse', *selectors)}"


def _survives_fusing(facts: Facts, chain: Chain) -> bool:
    """Whether the twin gives the same output with the whole chain run in the host's place."""
    model, inputs = facts.twin.model, facts.twin.inputs()
    with seeded():
        wanted = main_output(model(**inputs))
    with ExitStack() as undo, seeded():
        for layer in [module for module in model.modules() if type(module) is chain.parent_class]:
            children = {name: getattr(layer, name) for name in chain.names}
            for name, child in children.items():
                undo.callback(setattr, layer, name, child)
                setattr(layer, name, nn.Identity())
            setattr(layer, chain.host, _Composed(children, chain.host))
        try:
            return close(main_output(model(**inputs)), wanted)
        except Exception:  # the layer reads a child's attributes, or gives it another input
            return False


class _Composed(nn.Module):
    def __init__(self, children: dict[str, nn.Module], host: str) -> None:
        super().__init__()
        self.steps, self.host = children, host

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs.pop(first_parameter(type(self.steps[self.host])))
        for name, step in self.steps.items():
            x = step(x, *args[1:], **kwargs) if name == self.host else step(x)
        return x


def first_input(call: Call) -> Any:
    """None for a module that is called with no input, such as a table of position biases."""
    if call.args:
        return call.args[0]
    return call.kwargs.get(first_parameter(type(call.module))) if call.kwargs else None


def _name(call: Call) -> str:
    return call.path.rpartition(".")[2]


def _listed(classes: set[type]) -> str:
    return ", ".join(sorted(cls.__name__ for cls in classes))
