"""Finding out which norm a module computes, by running it."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...plan.probing import (
    NoMatch,
    attribute_behind,
    close,
    materialised,
    require_one_input,
    run,
    seeded,
)
from ...templates.package.layer_norm import MAX_WIDTH, reference


@dataclass(frozen=True)
class Norm:
    centered: bool
    offset: float
    cast_first: bool
    weight: str | None  # the names of its parameters
    bias: str | None
    eps: float
    eps_attribute: str | None  # None if eps is a literal in its code
    gives: str = ""  # "weight": its weight's dtype. "autocast": float32 under autocast

    @property
    def kind(self) -> str:
        return "LayerNorm" if self.centered else "RMSNorm"

    @property
    def handled(self) -> tuple[str | None, ...]:
        """The stock module's attributes that a kernel reads itself."""
        return self.weight, self.bias, self.eps_attribute, "normalized_shape"

    @property
    def op(self) -> str:
        """The shipped op that computes it. Only `layer_norm` takes a bias."""
        return "layer_norm" if self.centered or self.bias else "rms_norm"

    @property
    def options(self) -> str:
        """The op's keyword arguments that aren't at their defaults, each after a comma."""
        values = {"offset": self.offset, "cast_first": self.cast_first}
        changed = "".join(f", {name}={value}" for name, value in values.items() if value)
        return ", centered=False" + changed if self.bias and not self.centered else changed

    def call(self, x: str, weight: str, bias: str, eps: object) -> str:
        """The op's call as code. `weight` and `bias` are used only if this norm has them."""
        parameters = [weight if self.weight else "None"]
        if self.op == "layer_norm":
            parameters.append(bias if self.bias else "None")
        return f"{self.op}({x}, {', '.join(parameters)}, {eps}{self.options})"

    def in_layer(self, x: str, weight: str, bias: str, eps: object) -> str:
        """`call`, with the casts that give the stock dtype."""
        x = f"widened_by_autocast({x})" if self.gives == "autocast" else x
        return self.call(x, weight, bias, eps) + f".to({weight}.dtype)" * (self.gives == "weight")

    def eps_of(self, owner: str) -> str:
        return f"{owner}.{self.eps_attribute}" if self.eps_attribute else repr(self.eps)


def match_norms(modules: list[nn.Module]) -> list[Norm]:
    """The norm that each module computes. Modules with the same settings are run only once."""
    found: dict[str, Norm] = {}
    looks = [_look(module) for module in modules]
    for look, module in zip(looks, modules, strict=True):
        if look not in found:
            found[look] = match_norm(module)
    return [found[look] for look in looks]


def match_norm(stock: nn.Module) -> Norm:
    require_one_input(type(stock))
    shapes = {name: parameter.shape for name, parameter in stock.named_parameters()}
    if list(stock.children()) or list(stock.buffers()) or len(shapes) > 2:
        raise NoMatch("it holds more than a weight and a bias")
    declared = getattr(stock, "normalized_shape", ())
    spans = {*shapes.values(), *([tuple(declared)] if isinstance(declared, tuple) else [])} - {()}
    if len(spans) > 1 or any(len(shape) not in (1, 3 - len(shapes)) for shape in shapes.values()):
        raise NoMatch("its weight is neither a vector nor one vector for each head")
    span = spans.pop() if spans else (48,)
    if math.prod(span) > MAX_WIDTH:  # this also avoids running a huge embedding
        raise NoMatch(f"it is wider than {MAX_WIDTH}")
    module = materialised(stock)
    with seeded():
        # Tiny values reveal eps, a non-zero mean reveals centring, and 4-D input reveals the axis.
        rows = torch.randn((2, 3, 5)[: 4 - len(span)] + tuple(span)) + 0.5
        inputs = [rows * 1e-4, rows * 3e-3, rows, rows[0] * 1e3]
        outputs = [run(module, x.clone()) for x in inputs]
        attribute = attribute_behind(module, lambda: _fingerprint(run(module, inputs[0].clone())))
        epsilons = [getattr(module, attribute)] if attribute else [10.0**-n for n in range(3, 13)]
        names = list(permutations([*shapes, None, None][:2]))
        for (weight, bias), centered, offset, eps in product(names, (0, 1), (0.0, 1.0), epsilons):
            scale, shift = (name and getattr(module, name) for name in (weight, bias))
            if all(
                close(y, reference.layer_norm(x, scale, shift, eps, bool(centered), offset))
                for x, y in zip(inputs, outputs, strict=True)
            ):
                variant = bool(centered), offset, _casts_first(module, rows)
                return Norm(*variant, weight, bias, eps, attribute, _gives(module, rows))
    raise NoMatch("no variant of the reference gives its output")


def _casts_first(module: nn.Module, x: torch.Tensor) -> bool:
    """Whether it casts before scaling: then a float32 weight makes a bfloat16 input float32."""
    try:
        mixed = run(module, x.bfloat16()).dtype
    except NoMatch:
        mixed = torch.bfloat16
    if run(module.bfloat16(), x.bfloat16()).dtype != torch.bfloat16:
        raise NoMatch("its output's dtype differs from its input's")
    return mixed == torch.float32


def _gives(module: nn.Module, x: torch.Tensor) -> str:
    """`Norm.gives`, for a module in bfloat16."""
    with suppress(NoMatch):  # torch's own refuse an input of another dtype
        if [*module.parameters()] and run(module, x).dtype == torch.bfloat16:
            return "weight"
    with suppress(NoMatch), _AsCudaAutocast():
        if run(module, x.bfloat16()).dtype == torch.float32:
            return "autocast"
    return ""


class _AsCudaAutocast(TorchFunctionMode):
    """It runs torch's own norms in float32, which autocast for a CPU doesn't."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return result.float() if func in (F.layer_norm, F.rms_norm) else result


def _fingerprint(output: object) -> object:
    return output.abs().sum().item() if isinstance(output, torch.Tensor) else None


def _look(module: nn.Module) -> str:
    scalars = (bool, int, float, str, tuple, type(None))
    settings = [item for item in vars(module).items() if isinstance(item[1], scalars)]
    shapes = [(name, parameter.shape) for name, parameter in module.named_parameters()]
    return repr((type(module), settings, shapes))
