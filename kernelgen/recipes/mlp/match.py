"""Finding out which MLP a module computes, by running it."""

import copy
import inspect
from dataclasses import dataclass, replace
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from transformers.pytorch_utils import Conv1D

from ...plan import rules
from ...plan.facts import Facts
from ...plan.probing import NoMatch, agreed, attribute_behind, close, run, seeded
from ...plan.spec import Rule
from ...templates.package.mlp import reference

MERGED = "gate_up_proj"


@dataclass(frozen=True)
class Mlp:
    """`down(middle(activation(first(x)))) + residual`. Layers are paths in the stock module."""

    first: tuple[str, ...]  # the layers that take the input: the gate then up, or one
    down: str
    gated: bool
    activation: str | None
    middle: str | None  # a step with no kernel, such as a learnt activation, to be called
    residual: str | None  # the name of a second input
    bias: bool = False  # of the first layers
    mergeable: bool = False
    casts: bool = False  # it gives `down` its input in the dtype of its weight, as T5 does
    activation_attribute: str | None = None  # where the module keeps it, if it does
    # The attributes that hold dropout rates: before the last layer, and after it.
    inner_dropout: str | None = None
    outer_dropout: str | None = None

    @property
    def later(self) -> tuple[str, ...]:
        return (self.middle, self.down) if self.middle else (self.down,)

    @property
    def handled(self) -> tuple[str | None, ...]:
        """The stock module's attributes that a Layout reads itself."""
        rates = self.inner_dropout, self.outer_dropout
        return *self.first, *self.later, self.activation_attribute, *rates

    @property
    def dropouts(self) -> dict[str, str]:
        """By place: the path of the dropout module, or else of the attribute with the rate."""
        rates = {"inner_dropout": self.inner_dropout, "outer_dropout": self.outer_dropout}
        return {place: rate.removesuffix(".p") for place, rate in rates.items() if rate}

    def skipped(self, stock: nn.Module) -> list[str]:
        """The children that a Layout doesn't call."""
        called = *self.first, *self.later, *self.dropouts.values()
        return [name for name, _ in stock.named_children() if name not in called]

    def after(self, keep_projections: bool) -> tuple[str, ...]:
        """The names of the first layers in the Layout, after any merge."""
        return (MERGED,) if self.mergeable and not keep_projections else self.first

    def merge_rules(self, stock: nn.Module, keep_projections: bool) -> list[Rule]:
        merges = self.after(keep_projections) != self.first
        return rules.merged(stock, self.first, MERGED, sizes=None) if merges else []


def match_mlps(facts: Facts, cls: Any) -> Mlp:
    """What every instance of `cls` computes."""
    counts = {len(call.args) + len(call.kwargs) for call in facts.calls_of(cls)}
    if not counts:
        raise NoMatch("the twin never calls it")
    if counts not in ({1}, {2}):
        raise NoMatch("it takes more than an input and a residual")
    residual = list(inspect.signature(cls.forward).parameters)[-1] if counts == {2} else None
    modules = [module for module in facts.twin.model.modules() if type(module) is cls]
    return agreed([_match(module, residual) for module in modules], "formula")


def widths(stock: nn.Module, mlp: Mlp) -> tuple[int, int]:
    """The MLP's outer and inner widths."""
    return _inputs(stock.get_submodule(mlp.first[0])), _inputs(stock.get_submodule(mlp.down))


def _match(stock: nn.Module, residual: str | None) -> Mlp:
    linear = [path for path, m in stock.named_modules() if isinstance(m, (nn.Linear, Conv1D))]
    others = {key.rpartition(".")[0] for key in stock.state_dict()} - set(linear)
    if len(linear) not in (2, 3) or len(others) > 1 or "" in others:
        raise NoMatch("its weights aren't those of two or three linear layers")
    middles = others or [None, *(name for name, _ in stock.named_children() if name not in linear)]
    module = copy.deepcopy(stock).double()
    for middle, (*first, down), gated in product(middles, permutations(linear), (True, False)):
        for activation in [*reference.ACTIVATIONS, *([None] if middle and not gated else [])]:
            mlp = Mlp(tuple(first), down, gated, activation, middle, residual)
            if _has_the_shape(module, mlp) and _reproduces(module, mlp, {}):
                return _with_dropouts(module, _with_details(module, mlp))
    raise NoMatch("no variant of the reference gives its output")


def _has_the_shape(module: nn.Module, mlp: Mlp) -> bool:
    layers = [module.get_submodule(path) for path in mlp.first]
    outer, inner = widths(module, mlp)
    return (
        (mlp.gated or len(layers) == 1)
        and all(_inputs(layer) == outer for layer in layers)
        and sum(layer.weight.numel() for layer in layers) == outer * inner * (1 + mlp.gated)
    )


def _arguments(module: nn.Module, mlp: Mlp, scale: float = 1.0) -> list[Tensor]:
    shape = (1 + bool(mlp.residual), 2, 5, widths(module, mlp)[0])
    with seeded():
        return list(scale * torch.randn(shape, dtype=torch.float64))


def _reproduces(module: nn.Module, mlp: Mlp, rates: dict[str, float]) -> bool:
    def formula(x: Tensor, residual: Any = 0.0) -> Tensor:
        hidden = torch.cat([module.get_submodule(path)(x) for path in mlp.first], dim=-1)
        if mlp.activation:
            hidden = reference.activate(hidden, mlp.activation, gated=mlp.gated)
        if mlp.middle:
            hidden = module.get_submodule(mlp.middle)(hidden)
        y = module.get_submodule(mlp.down)(F.dropout(hidden, rates.get("inner", 0.0)))
        return F.dropout(y, rates.get("outer", 0.0)) + residual

    def output(function: Any, scale: float) -> Any:
        arguments = _arguments(module, mlp, scale)
        with seeded():
            return run(function, *arguments)

    try:  # large inputs reveal any clamp
        return all(close(output(module, s), output(formula, s), 1e-6) for s in (1.0, 50.0))
    except NoMatch:
        return False


def _with_details(module: nn.Module, mlp: Mlp) -> Mlp:
    layers = [module.get_submodule(path) for path in mlp.first]
    biases = {layer.bias is not None for layer in layers}
    plain = all(type(layer) is nn.Linear for layer in layers) and len(biases) == 1
    attribute = next((n for n, m in module.named_children() if _computes(m, mlp.activation)), None)
    mlp = replace(mlp, bias=any(biases), mergeable=plain and len(layers) == 2)
    return replace(mlp, activation_attribute=attribute, casts=_casts(module, mlp))


def _casts(module: nn.Module, mlp: Mlp) -> bool:
    """Whether it runs with its last layer in another dtype than the rest."""
    mixed = copy.deepcopy(module)
    mixed.get_submodule(mlp.down).float()
    try:
        run(mixed, *_arguments(module, mlp))
    except NoMatch:
        return False
    return True


def _computes(child: nn.Module, activation: str | None) -> bool:
    try:
        return not list(child.parameters()) and reference.activation_name(child) == activation
    except (ValueError, TypeError, RuntimeError):  # some other child
        return False


def _with_dropouts(module: nn.Module, mlp: Mlp) -> Mlp:
    """Finds where dropout runs in `train()`, and tests the whole formula again in that mode."""
    module.train()

    def rates() -> dict[str, float]:
        """The dropout rates: `inner` before the last layer has run, and `outer` after."""
        spy, arguments = _DropoutSpy(), _arguments(module, mlp)
        with seeded(), spy, module.get_submodule(mlp.down).register_forward_hook(spy.passed_down):
            run(module, *arguments)
        return spy.rates

    def attribute(place: str) -> str | None:
        name = attribute_behind(module, lambda: rates().get(place))
        if found.get(place) and name is None:
            raise NoMatch("its dropout rate isn't an attribute")
        return name

    found = rates()
    if not _reproduces(module, mlp, found):
        raise NoMatch("it computes something else in train()")
    return replace(mlp, **{f"{place}_dropout": attribute(place) for place in found})  # type: ignore[arg-type]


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
