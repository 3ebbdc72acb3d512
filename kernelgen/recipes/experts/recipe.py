"""A block that holds a mixture of experts, with kernels for its experts and its router."""

import inspect
from collections.abc import Iterator
from typing import Any

from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...core.card import Use
from ...core.errors import UsageError
from ...plan.assumptions import relied_on
from ...plan.facts import Facts
from ...plan.launches import in_bfloat16, launches, stock_launches
from ...plan.names import module_name
from ...plan.probing import choose_class
from ...plan.spec import KernelSpec, Recipe, Request
from ...plan.stock import stock_as_code
from ...plan.stock_code import require_importable, signature_of
from ...templates.package.router.reference import Routing
from .match import Experts, block_of, host_of, match_experts
from .router import NAMES, Router, find_router

STOCK_EXPERTS = (
    "Experts that are quantised, offloaded or under a LoRA run the stock code, and so do those for "
    "which you choose an `experts_implementation`."
)
FP8_EXPERTS = "Block FP8 experts are the exception: in inference, the kernels read them in place."
QUANTISED = (
    "This checkpoint is quantised. Where that includes its experts, their kernels run only if it "
    "is dequantised as it loads."
)


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    if request.stateless:
        raise UsageError(f"The {recipe.name} recipe needs a Layout.", "Leave out --stateless.")
    _, (block, experts) = choose_class(
        facts, request.replaces, lambda cls: _match(facts, cls), "mixture of experts", recipe.hint
    )
    stock = next(
        module
        for path in facts.paths_by_class[block]
        if hasattr(module := facts.modules[path], experts.name)
    )
    routers = ((name, find_router(facts, type(child))) for name, child in stock.named_children())
    router_name, router = next(((n, found) for n, found in routers if found), (None, None))
    layer = request.name or "MoeExperts"
    host, prefix = host_of(facts, block)
    context = {
        "stock": host.__name__,
        "home": host.__module__,
        "init": signature_of(host.__init__),
        "call": signature_of(host.forward),
        "prefix": prefix,
        "is_hosted": False,
        "fp8": (fp8 := "fp8" in facts.formats(request.quantized)),
        "experts": experts,
        "inputs": _parameters(experts.cls),
        "transposed": getattr(stock, experts.name).is_transposed,
        "biased": getattr(stock, experts.name).has_bias,
        "gate_file": f"{module_name(experts.cls.__name__)}_gate",
        "router": router,
        "router_name": router_name,
        **(_router_context(facts, router, getattr(stock, str(router_name))) if router else {}),
    }
    summary = f"runs `{experts.cls.__name__}` as grouped matmuls over the stock weights"
    summary += f", and the top-k of `{router.cls.__name__}` in one launch." if router else "."
    yield KernelSpec(
        recipe,
        Use(facts.key_for(host), layer),
        recipe.name,
        summary,
        context,
        limits=(f"{STOCK_EXPERTS} {FP8_EXPERTS}" if fp8 else STOCK_EXPERTS,),
        notes=(QUANTISED,) if facts.quantised and not fp8 else (),
        own_files=_gate_files(experts, context["gate_file"]),
    )


def _match(facts: Facts, cls: type) -> tuple[Any, Experts]:
    block = block_of(facts, cls)
    require_importable(block)
    require_importable(host_of(facts, block)[0])
    return block, match_experts(facts, block)


def _parameters(cls: Any) -> list[str]:
    return list(inspect.signature(cls.forward).parameters)[1:]


def _router_context(facts: Facts, router: Router, true: Any) -> dict[str, Any]:
    settings = {field: f"self.{name}" for field, name in router.read.items()}
    for field, default in Routing._field_defaults.items():
        if (value := getattr(router.fixed, field)) != default:
            settings[field] = repr(value)
    handled = [name for names in NAMES.values() for name in names]
    return {
        "router_call": signature_of(router.cls.forward),
        "router_input": _parameters(router.cls)[0],
        "routing": ", ".join(f"{f}={settings[f]}" for f in Routing._fields if f in settings),
        "true_routing": router.routing(true),
        "expert_count": len(true.get_submodule(router.linear).weight),
        "description": stock_as_code(
            relied_on(facts, router.cls, handled=[*handled, router.linear])
        ),
    }


def _gate_files(experts: Experts, stem: str) -> dict[str, str]:
    """A model's own gate: its reference, its device functions, and what joins them to the op."""
    if (own := experts.own_gate) is None:
        return {}
    inputs = "gate, up" if experts.gate.pairing else "gate"
    arguments = ", ".join([inputs, *(f"SETTINGS[{i}]" for i in range(len(own.scalars)))])
    slopes = "gate_slope, up_slope" if experts.gate.pairing else "gate_slope = up_slope"
    kernel = f'''{own.kernel}

@triton.jit
def value_and_slopes(
    gate: tl.tensor, up: tl.tensor, SETTINGS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The gate as the experts' kernels call it."""
    {slopes} = gate_gradients(tl.full(gate.shape, 1.0, tl.float32), {arguments})
    return gate_value({arguments}), gate_slope, up_slope
'''
    joined = f'''"""The gate of `{experts.cls.__name__}`, derived from its code."""

from .._support import backend
from ..experts.gates import add_gate
from .reference import gate_value

if backend.AVAILABLE:
    from . import kernel

OWN_GATE = add_gate(
    "{experts.cls.__name__}", gate_value, kernel.value_and_slopes if backend.AVAILABLE else None
)
'''
    files = {"__init__": joined, "kernel": kernel, "reference": own.reference}
    return {f"{stem}/{name}.py": text for name, text in files.items()}


def covers(facts: Facts, spec: KernelSpec) -> list[str]:
    """Not the rest of the block, such as a shared expert."""
    parts = [part.cls for part in (spec.context["experts"], spec.context["router"]) if part]
    inside = tuple(f"{path}." for cls in parts for path in facts.paths_by_class[cls])
    return [path for path in facts.modules if f"{path}.".startswith(inside)]


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    """Against `batched_mm`, which Transformers picks for one token."""
    experts, router = spec.context["experts"], spec.context["router"]
    call = facts.calls_of(experts.cls)[0]
    module, args, kwargs = in_bfloat16((call.module, call.args, dict(call.kwargs)))
    batched = ALL_EXPERTS_FUNCTIONS["batched_mm"]
    ours = 4 if module.is_transposed else 2
    saved = (launches(batched, module, *args, **kwargs) - ours) * len(
        facts.paths_by_class[experts.cls]
    )
    if router:
        routers = facts.paths_by_class[router.cls]
        ours = 2 + (2 + router.has_linear_bias) * router.upcasts + router.float_logits
        saved += stock_launches(facts, routers) - ours * len(routers)
    return saved
