"""Learning, by running it, how a router turns its logits into a choice of experts."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ...plan.facts import Facts
from ...plan.probing import close, seeded
from ...templates.package.router.reference import Routing, choose

# Where routers keep each setting. A name is only a guess, which is kept if the results agree.
NAMES = {
    "top_k": ("top_k",),
    "groups": ("num_group", "n_group"),
    "kept_groups": ("topk_group",),
    "normalise": ("norm_topk_prob",),
    "scale": ("routed_scaling_factor", "router_scaling_factor", "route_scale"),
}
# Settings that differ from each other, so that a guess can't be right by coincidence.
_DISTINCT = {"top_k": 3, "groups": 4, "kept_groups": 2, "scale": 1.7}
_EXPERTS, _TOKENS = 24, 256


@dataclass(frozen=True)
class Router:
    cls: Any
    fixed: Routing
    read: Mapping[str, str]  # the other settings, and the attributes that hold them
    linear: str  # the child that gives the logits, or "" if the router has the weight
    bias: str | None  # what sways the choice: `self.name`, or the second argument's name
    has_linear_bias: bool = False
    upcasts: bool = False  # the linear layer runs in float32
    float_logits: bool = False
    weights_dtype: str = "logits"  # or "input" or "float32"

    def routing(self, module: nn.Module) -> Routing:
        return self.fixed._replace(**{f: getattr(module, name) for f, name in self.read.items()})


@dataclass(frozen=True)
class _Sample:
    """A call of the stock router."""

    module: nn.Module
    x: Tensor
    bias: Tensor | None
    logits: Tensor
    weights: Tensor
    index: Tensor


def find_router(facts: Facts, cls: type) -> Router | None:
    """None if `cls` is no router that the kernel reproduces. The stock one then stays."""
    calls = facts.calls_of(cls)
    if not calls or not cls.__module__.startswith("transformers.") or not calls[0].args:
        return None
    stock = calls[0].module
    if not any(hasattr(stock, name) for name in NAMES["top_k"]):
        return None
    instances = [call.module for call in calls]
    instances += [facts.modules[path] for path in facts.paths_by_class[cls]]
    kinds = list({_settings(module): module for module in instances}.values())
    try:
        with seeded():
            return _fit(kinds, calls[0].args[0].ndim, len(calls[0].args) + len(calls[0].kwargs))
    except Exception:  # the model's code can raise anything on our test input
        return None


def _settings(module: nn.Module) -> str:
    return str({k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)})


def _fit(instances: list[nn.Module], rank: int, argument_count: int) -> Router | None:
    stock = instances[0]
    children = list(stock.named_children())
    if argument_count > 2 or [type(child) for _, child in children] not in ([], [nn.Linear]):
        return None
    linear = children[0][0] if children else ""
    modules = [_runnable(module) for module in instances]
    modules += [_with_distinct_settings(modules[0], linear, flip) for flip in (False, True)]
    vectors = [n for n, t in _tensors(stock) if t.ndim == 1 and n.rpartition(".")[2] != "bias"]
    bias = f"self.{vectors[0]}" if vectors else None
    if argument_count == 2:
        bias = list(inspect.signature(stock.forward).parameters)[1]
    has_linear_bias = getattr(stock.get_submodule(linear), "bias", None) is not None
    outline = Router(type(stock), Routing(0), {}, linear, bias, has_linear_bias)

    # Logits far below zero show what is added to the sum of the scores.
    shapes = ((1.0, 0.0, False), (3.0, 0.0, True), (1.0, -42.0, False))
    samples = [
        _sample(outline, module.train(training), rank, torch.float32, spread, shift)
        for spread, shift, training in shapes
        for module in reversed(modules)
    ]
    fitting = (r for r in _guesses(outline, stock) if all(_agrees(r, s) for s in samples))
    if (router := next(fitting, None)) is None:
        return None
    halves = [_sample(router, module.eval(), rank, torch.bfloat16, 1.0, 0.0) for module in modules]
    return _with_dtypes(router, halves)


def _guesses(outline: Router, stock: nn.Module) -> Iterator[Router]:
    """The simplest come first."""
    held = {f: name for f, names in NAMES.items() for name in names if hasattr(stock, name)}
    groupings = [((), 2), *((("groups", "kept_groups"), top) for top in (2, 1))]
    norms: list[tuple[tuple[str, ...], bool, float]] = [((), False, 0.0)]
    norms += [(read, True, eps) for read in ((), ("normalise",)) for eps in (0.0, 1e-20, 1e-6)]
    for bias, (grouped, top), (normed, normalise, eps), scaled, score, by_logits in product(
        dict.fromkeys((None, outline.bias)),
        groupings,
        norms,
        ((), ("scale",)),
        ("softmax", "sigmoid"),
        (True, False),
    ):
        fields = ("top_k", *grouped, *normed, *scaled)
        if all(field in held for field in fields):
            fixed = Routing(0, score, by_logits, normalise, eps, group_top=top)
            yield replace(outline, fixed=fixed, read={f: held[f] for f in fields}, bias=bias)


def _tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


def _runnable(module: nn.Module) -> nn.Module:
    module = copy.deepcopy(module).to_empty(device="cpu").float()
    for _, tensor in _tensors(module):
        tensor.normal_(std=tensor.shape[1] ** -0.5 if tensor.ndim == 2 else 0.1)
    return module


def _with_distinct_settings(module: nn.Module, linear: str, normalise: bool) -> nn.Module:
    module = copy.deepcopy(module)
    count = module.get_submodule(linear).weight.shape[0]
    for name, tensor in _tensors(module):
        owner, _, leaf = name.rpartition(".")
        resized = tensor.new_empty((_EXPERTS, *tensor.shape[1:]))
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(
            module.get_submodule(owner), leaf, nn.Parameter(resized) if is_parameter else resized
        )
    for name, value in vars(module).items():
        if type(value) is int and value == count and "expert" in name:
            setattr(module, name, _EXPERTS)
    for field, value in (_DISTINCT | {"normalise": normalise}).items():
        for name in (name for name in NAMES[field] if hasattr(module, name)):
            setattr(module, name, value)
    return _runnable(module)


def _sample(
    router: Router, module: nn.Module, rank: int, dtype: torch.dtype, spread: float, shift: float
) -> _Sample:
    weight = module.get_submodule(router.linear).weight
    x = spread * torch.randn(_TOKENS, weight.shape[1])
    if shift:
        x += shift * torch.linalg.pinv(weight).sum(1)
    module, x = copy.deepcopy(module), x.to(dtype).view(*[1] * (rank - 2), *x.shape)
    for parameter in module.parameters():  # as `from_pretrained` leaves them: buffers stay float32
        parameter.data = parameter.data.to(dtype)
    owned = router.bias is None or router.bias.startswith("self.")
    given = [] if owned else [0.1 * torch.randn(len(weight))]
    logits, weights, index = module(x, *given)
    held = dict(_tensors(module)).get(str(router.bias).removeprefix("self."))
    return _Sample(module, x.flatten(0, -2), given[0] if given else held, logits, weights, index)


def _logits(router: Router, sample: _Sample) -> Tensor:
    layer = sample.module.get_submodule(router.linear)
    tensors = [sample.x, layer.weight, *([layer.bias] if router.has_linear_bias else [])]
    logits = F.linear(*(tensor.float() if router.upcasts else tensor for tensor in tensors))
    return logits.float() if router.float_logits else logits


def _agrees(router: Router, sample: _Sample) -> bool:
    """The order of a token's experts is free: it only changes the order of a sum."""
    bias = sample.bias if router.bias else None
    weights, index = choose(sample.logits, bias, router.routing(sample.module), torch.float32)
    ours, theirs = index.sort(), sample.index.sort()
    # Among hundreds of tokens, rounding may decide a choice or two.
    same = (ours.values == theirs.values).all(-1)
    return bool(same.float().mean() > 0.98) and close(
        weights.gather(-1, ours.indices)[same], sample.weights.gather(-1, theirs.indices)[same]
    )


def _with_dtypes(router: Router, halves: list[_Sample]) -> Router | None:
    """In bfloat16 the logits must be the same bits, and the scores must not be rounded."""
    forms = [(False, False), (False, True), *([] if router.linear else [(True, False)])]
    for upcasts, float_logits in forms:
        typed = replace(router, upcasts=upcasts, float_logits=float_logits)
        if all(_same_choice(typed, sample) for sample in halves):
            logits, weights = halves[0].logits, halves[0].weights
            other = "float32" if weights.dtype == torch.float32 else "input"
            return replace(
                typed, weights_dtype="logits" if weights.dtype == logits.dtype else other
            )
    return None


def _same_choice(router: Router, sample: _Sample) -> bool:
    logits = _logits(router, sample)
    if logits.dtype != sample.logits.dtype or not torch.equal(logits, sample.logits):
        return False
    bias = sample.bias if router.bias else None
    _, index = choose(logits, bias, router.routing(sample.module), torch.float32)
    ours, theirs = (logits.gather(-1, chosen).sort().values for chosen in (index, sample.index))
    return bool((ours == theirs).all(-1).float().mean() > 0.98)
