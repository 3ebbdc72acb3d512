"""Learning, by running it, which MLP a module computes."""

import copy
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any, Optional

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from kernelgen.plan import rules
from kernelgen.plan.facts import Facts
from kernelgen.plan.probing import (
    NoMatch,
    agreed,
    attribute_behind,
    close,
    require_one_input,
    run,
    seeded,
)
from kernelgen.plan.spec import Rule

from . import reference

MERGED = "gate_up_proj"


@dataclass(frozen=True)
class Mlp:
    first: tuple[str, ...]  # the layers that take the input: the gate then up, or one
    down: str
    gated: bool
    activation: str
    activation_attribute: Optional[str]  # where the module keeps it, if it does
    bias: bool  # of the first layers
    mergeable: bool
    # The attributes that hold dropout rates: after the activation, and on the output.
    inner_dropout: Optional[str] = None
    outer_dropout: Optional[str] = None

    def after(self, keep_projections: bool) -> tuple[str, ...]:
        """The first layers in a Layout."""
        return (MERGED,) if self.mergeable and not keep_projections else self.first

    def merge_rules(self, stock: nn.Module, keep_projections: bool) -> list[Rule]:
        merges = self.after(keep_projections) != self.first
        return rules.merged(stock, self.first, MERGED, sizes=None) if merges else []


def match_mlps(facts: Facts, cls: type) -> Mlp:
    """What every instance of `cls` computes."""
    require_one_input(cls)
    modules = [module for module in facts.twin.model.modules() if type(module) is cls]
    if not modules:
        raise NoMatch("the twin has none to run")
    return agreed([_match(module) for module in modules], "formula")


def widths(stock: nn.Module, mlp: Mlp) -> tuple[int, int]:
    """The MLP's outer and inner widths."""
    return _inputs(getattr(stock, mlp.first[0])), _inputs(getattr(stock, mlp.down))


def _match(stock: nn.Module) -> Mlp:
    names = [n for n, child in stock.named_children() if isinstance(child, (nn.Linear, Conv1D))]
    owners = {key.rpartition(".")[0] for key in stock.state_dict()}
    if len(names) not in (2, 3) or owners != set(names):
        raise NoMatch("its weights aren't those of two or three linear layers")
    module = copy.deepcopy(stock).double()
    with seeded():
        for *first, down in permutations(names):
            if mlp := _try(module, tuple(first), down):
                return _with_dropouts(module, mlp)
    raise NoMatch("no variant of the reference gives its output")


def _try(module: nn.Module, first: tuple[str, ...], down: str) -> Optional[Mlp]:
    layers = [getattr(module, name) for name in first]
    x = torch.randn(2, 5, _inputs(layers[0]), dtype=torch.float64)
    inputs = [x, 50 * x]  # large ones show a clamp
    try:
        outputs = [run(module, x.clone()) for x in inputs]
        projected = [torch.cat([run(layer, x) for layer in layers], dim=-1) for x in inputs]
    except NoMatch:
        return None
    last = getattr(module, down)
    for gated, activation in product((True, False), reference.ACTIVATIONS):
        fits = projected[0].shape[-1] == _inputs(last) * (1 + gated) and (gated or len(first) == 1)
        if fits and all(
            close(y, last(reference.activate(hidden, activation, gated=gated)), 1e-6)
            for hidden, y in zip(projected, outputs)
        ):
            biases = {layer.bias is not None for layer in layers}
            plain = all(type(layer) is nn.Linear for layer in layers) and len(biases) == 1
            attribute = _activation_attribute(module, activation)
            return Mlp(
                first, down, gated, activation, attribute, any(biases), plain and len(first) == 2
            )
    return None


def _activation_attribute(module: nn.Module, activation: str) -> Optional[str]:
    for name, child in module.named_children():
        try:
            if not list(child.parameters()) and reference.activation_name(child) == activation:
                return name
        except (ValueError, TypeError, RuntimeError):  # some other child
            continue
    return None


def _with_dropouts(module: nn.Module, mlp: Mlp) -> Mlp:
    """Finds where `train()` drops out, and proves the whole formula again in that mode."""
    module.train()
    x = torch.randn(2, 5, widths(module, mlp)[0], dtype=torch.float64)

    def rates() -> dict[str, float]:
        """By place, which is told by whether the last layer has run."""
        spy = _DropoutSpy()
        with spy, getattr(module, mlp.down).register_forward_hook(spy.passed_down):
            run(module, x.clone())
        return spy.rates

    found = rates()
    attributes = {p: attribute_behind(module, lambda p=p: rates().get(p)) for p in found}  # type: ignore[misc]
    if any(rate and attributes[place] is None for place, rate in found.items()):
        raise NoMatch("its dropout rate isn't an attribute")
    with seeded():
        wanted = run(module, x.clone())
    with seeded():
        hidden = torch.cat([getattr(module, name)(x) for name in mlp.first], dim=-1)
        hidden = reference.activate(hidden, mlp.activation, gated=mlp.gated)
        y = getattr(module, mlp.down)(F.dropout(hidden, found.get("inner", 0.0)))
        if not close(F.dropout(y, found.get("outer", 0.0)), wanted, 1e-6):
            raise NoMatch("it computes something else in train()")
    return replace(
        mlp, inner_dropout=attributes.get("inner"), outer_dropout=attributes.get("outer")
    )


class _DropoutSpy(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.place = "inner"
        self.rates: dict[str, float] = {}

    def passed_down(self, *hook_arguments: Any) -> None:
        self.place = "outer"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.dropout:
            self.rates[self.place] = kwargs["p"]
        return func(*args, **(kwargs or {}))


def _inputs(layer: nn.Module) -> int:
    return layer.weight.shape[0 if isinstance(layer, Conv1D) else 1]
