"""Finding out whether a mixer is the gated delta rule or Mamba-2, and which child does what.

Each reading of its children is run beside the stock code, over a padded prompt and cached steps.
"""

import ast
import copy
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, permutations, product
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from ...compat.kernels import kernel_functions
from ...model.nested import tensors_in
from ...model.quiet import quietly
from ...plan import own_code
from ...plan import stock_code as code
from ...plan.assumptions import relied_on
from ...plan.facts import Facts
from ...plan.launches import in_bfloat16, launches
from ...plan.probing import NoMatch, close, seeded
from ...templates.package._support import backend
from ...templates.package.decoder import Around
from ...templates.package.mixer import gated_delta, mamba2
from ...templates.package.mixer.convolution import CONVOLUTION
from ...templates.package.mixer.gated_delta import GatedDelta
from ...templates.package.mixer.mamba2 import Mamba2
from ...templates.package.mlp.reference import ACTIVATIONS
from . import copies, fusing

LAUNCHES = 4  # of a fused mixer, for a token
# The package finds Transformers' functions under a private name of `kernels`.
HAS_FUNCTIONS = {f"_kernel_funcs.{CONVOLUTION}": "Func"}
_ARGUMENTS = ["hidden_states", "cache", "attention_mask", "kwargs"]
_MOST_PROJECTIONS = 6
_HEAD_SIZE = re.compile(r"head.*(dim|size)|d_head")


@dataclass(frozen=True)
class Mixer:
    how: GatedDelta | Mamba2
    assumes: dict[str, Any]


def why_called(facts: Facts, cls: type) -> str | None:
    """For a mixer that the layer's kernel calls as it is, the reason. None for any other class."""
    functions = kernel_functions(facts.modules[facts.paths_by_class[cls][0]])
    if not any("conv1d" in name for name in functions):
        return None
    try:
        (with_fused_convolution if _only_convolves(functions) else match_mixer)(facts, cls)
    except NoMatch as reason:
        return reason.args[0]
    return None


def _only_convolves(functions: Iterable[str]) -> bool:
    return all("conv1d" in name for name in functions)


def match_mixer(facts: Facts, cls: type) -> Mixer:
    modules = list(dict.fromkeys(call.module for call in facts.calls_of(cls)))
    functions = kernel_functions(modules[0])
    if CONVOLUTION not in functions or not {gated_delta.SCAN, mamba2.SCAN} & {*functions}:
        raise NoMatch("its recurrence is neither the gated delta rule nor Mamba-2")
    if list(inspect.signature(modules[0].forward).parameters) != _ARGUMENTS:
        raise NoMatch(f"its forward doesn't take just {', '.join(_ARGUMENTS)}")
    children = [name for name, _ in modules[0].named_children()]
    sizes = [name for name, value in vars(modules[0]).items() if type(value) is int]
    settings = relied_on(facts, cls, handled=[*children, *sizes])
    gains = [name for name in settings if type(getattr(modules[0], name, None)) is float]
    first, *others = (_Probe(module, _width(facts, cls), gains) for module in modules)
    readings = _gated_deltas if gated_delta.SCAN in functions else partial(_mamba2s, gains)
    for how in readings(modules[0]):
        if first.is_computed_by(how) and all(probe.is_computed_by(how) for probe in others):
            assumes = {name: value for name, value in settings.items() if name not in how}
            return Mixer(how, assumes | HAS_FUNCTIONS)
    raise NoMatch("it has other steps around its scan than the kernels do")


def with_fused_convolution(facts: Facts, cls: Any) -> tuple[ast.FunctionDef, tuple[str, ...]]:
    """The forward of a mixer that has only a short convolution, and the children that hold that."""
    module = facts.calls_of(cls)[0].module
    functions = kernel_functions(module)
    if CONVOLUTION not in functions or not _only_convolves(functions):
        raise NoMatch("it is no plain short convolution")
    convs = tuple(_children(module, lambda child: type(child) is nn.Conv1d))
    forward = copies.checked(cls, own_code.forward_of(cls), unhooked=convs)
    calls: list[Any] = [n for n in ast.walk(forward) if fusing.is_call_of(n, CONVOLUTION)]
    if not calls or not all(
        call.args and code.own_attribute(call.args[0]) in convs for call in calls
    ):
        raise NoMatch("its convolution isn't one of its children")
    for call in calls:
        call.func, call.args = code.expression("convolve"), [code.expression("self"), *call.args]
    return forward, convs


def launches_saved(facts: Facts, paths: list[str]) -> int:
    cls = type(facts.modules[paths[0]])
    module = in_bfloat16(facts.calls_of(cls)[0].module)
    x, cache = torch.ones(1, 1, _width(facts, cls), dtype=torch.bfloat16), _cache(module)
    with quietly(), torch.no_grad():
        module(x, cache)
        return len(paths) * (launches(partial(module, cache=cache), x) - LAUNCHES)


def _width(facts: Facts, cls: type) -> int:
    call = facts.calls_of(cls)[0]
    return tensors_in([call.args, call.kwargs.get(_ARGUMENTS[0])])[0].shape[-1]


def _children(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> list[str]:
    return [name for name, child in module.named_children() if wanted(child)]


def _roles(module: nn.Module) -> Iterator[tuple[list[str], str, str | None, str, str | None]]:
    """Each way to choose the projections, convolution, norm, last projection and activation."""
    linears = _children(module, lambda child: isinstance(child, nn.Linear))
    convs = _children(module, lambda child: isinstance(child, nn.Conv1d))
    norms = _children(module, lambda child: len(inspect.signature(child.forward).parameters) == 2)
    activations = [*ACTIVATIONS, None]
    for activation, conv, norm, out in product(activations, convs, [*norms, None], linears):
        projections = [name for name in linears if name != out]
        inputs = {getattr(module, name).in_features for name in projections}
        if inputs == {getattr(module, out).out_features}:
            yield projections, conv, norm, out, activation


def _gated_deltas(module: Any) -> Iterator[GatedDelta]:
    # Several sizes are often equal, and then only the name tells a key head's from the others.
    sizes = [name for name in vars(module) if _HEAD_SIZE.search(name)]
    sizes.sort(key=lambda name: not {"k", "key", "qk"} & {*name.split("_")})
    for projections, conv, norm, out, activation in _roles(module):
        if norm is None or len(projections) > _MOST_PROJECTIONS:
            continue
        values = getattr(module, out).in_features
        keys = (getattr(module, conv).in_channels - values) // 2
        orders = _orders(module, projections, [keys, keys, values, values])
        for size, scale, by_key_head, order in product(sizes, (1.0, 2.0), (False, True), orders):
            yield GatedDelta(order, conv, norm, out, size, activation, by_key_head, scale)


def _orders(module: Any, names: list[str], widths: list[int]) -> list[tuple[str, ...]]:
    """Those in which each projection ends where one of `widths` does, or after them all."""
    ends = [*accumulate(widths)]

    def fits(order: tuple[str, ...]) -> bool:
        found = accumulate(getattr(module, name).out_features for name in order)
        return all(end in ends or end > ends[-1] for end in found)

    return [*filter(fits, permutations(names))]


def _mamba2s(gains: list[str], module: Any) -> Iterator[Mamba2]:
    vectors = [name for name, _ in module.named_buffers(recurse=False)]
    for projections, conv, norm, out, activation in _roles(module):
        for projection, gain, vector in product(projections, [None, *gains], [None, *vectors]):
            yield Mamba2(projection, conv, norm, out, activation, gain, vector)


def _cache(module: Any) -> Any:
    return Cache(layers=[LinearAttentionLayer() for _ in range(module.layer_idx + 1)])


class _Probe:
    """A copy of a mixer in which no weight, buffer or gain is one that could go unnoticed."""

    def __init__(self, module: nn.Module, width: int, gains: list[str]) -> None:
        self.module = copy.deepcopy(module).float().eval()
        with seeded():
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                tensor.copy_(torch.randn(tensor.shape) * tensor[0].numel() ** -0.5)
            vars(self.module).update({name: 1 + torch.rand(()).item() for name in gains})
            self.x = torch.randn(2, 8, width)
        try:
            self.wanted = self._results(self.module)
        except Exception as error:  # the model's code can raise anything on our test input
            raise NoMatch(f"it doesn't run on its own ({type(error).__name__})") from error

    def is_computed_by(self, how: GatedDelta | Mamba2) -> bool:
        with (
            suppress(RuntimeError, AttributeError, TypeError, ValueError, ZeroDivisionError),
            patch.object(backend, "INTERPRETED", False),
        ):
            found = self._results(partial(how.forward, self.module, Around()))
            return all(close(*pair, 1e-4) for pair in zip(found, self.wanted, strict=True))
        return False

    def _results(self, forward: Callable[..., Tensor]) -> list[Tensor]:
        cache, (prompt, *rest) = _cache(self.module), self.x.split([4, 2, 1, 1], 1)
        mask = torch.tensor([[0, 0, 1, 1], [1, 1, 0, 1]])
        with quietly(), torch.no_grad():
            outputs = [forward(prompt, cache, mask), *(forward(x, cache) for x in rest)]
        return [*outputs, *tensors_in(vars(cache.layers[-1]))]
