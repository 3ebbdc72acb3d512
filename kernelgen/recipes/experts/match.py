"""Learning, by running them, whether a block's experts compute what the kernels do."""

import copy
import sys
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from ...deriving.gate import derive_gate
from ...plan.facts import Facts
from ...plan.probing import NoMatch, close, run, seeded
from ...plan.stock_code import require_importable
from ...templates.package._support.moe import is_experts, stock_gate
from ...templates.package.experts import Gate, find_gate, reference, weights_of
from .router import find_router


@dataclass(frozen=True)
class Experts:
    name: str  # in the block
    cls: Any
    gate: Gate  # of one layer
    own_gate: Any  # what `derive_gate` printed, if some layer's gate is no standard one


def block_of(facts: Facts, cls: type) -> type:
    """The class that holds the experts: `cls`, or its parent if `cls` is experts or a router."""
    for path in facts.paths_by_class[cls]:
        module, parent = facts.modules[path], facts.modules.get(path.rpartition(".")[0])
        if any(map(is_experts, module.children())):
            return cls
        for child in module.children():
            if any(map(is_experts, child.children())) and _is_built_from_a_table(type(child)):
                return type(child)
        if parent and any(map(is_experts, parent.children())) and _is_part(facts, module):
            return type(parent)
    raise NoMatch("it holds no module with Transformers' experts interface")


def host_of(facts: Facts, block: type) -> tuple[Any, str]:
    """The class that gets the Layout, and the prefix that leads from it to `block`'s children."""
    if not _is_built_from_a_table(block):
        return block, ""
    parent, _, name = facts.paths_by_class[block][0].rpartition(".")
    return type(facts.modules[parent]), f"{name}."


def _is_built_from_a_table(cls: type) -> bool:
    """The loader patches a class by its name in the modeling file, so a dict keeps the old one."""
    tables = (value for value in vars(sys.modules[cls.__module__]).values() if type(value) is dict)
    return any(entry is cls for table in tables for entry in table.values())


def _is_part(facts: Facts, module: nn.Module) -> bool:
    return is_experts(module) or find_router(facts, type(module)) is not None


def match_experts(facts: Facts, block: type[nn.Module]) -> Experts:
    running = [call for call in facts.calls if is_experts(call.module)]
    held = {
        (name, type(child))
        for module in facts.twin.model.modules()
        if type(module) is block
        for name, child in module.named_children()
        if any(child is call.module for call in running)
    }
    if len(held) != 1:
        raise NoMatch("it runs several sets of experts" if held else "its experts never run")
    ((name, cls),) = held
    require_importable(cls)
    modules = [call.module for call in running if type(call.module) is cls]
    if any(getattr(module, "has_post_expert_norm", False) for module in modules):
        raise NoMatch("it norms each expert's output before the sum")
    for module in dict.fromkeys(modules):
        _require_the_formula(module)

    # A twin may lack the layers that clamp, so the true model's gates count too.
    everywhere = [*modules, *(facts.modules[path] for path in facts.paths_by_class[cls])]
    gates = [find_gate(module) for module in everywhere]
    if None not in gates:
        return Experts(name, cls, gates[0], None)
    odd = everywhere[gates.index(None)]
    own = derive_gate(odd)
    pairing = ("interleaved" if own.interleaved else "halves") if odd.has_gate else None
    settings = [attrgetter(source.removeprefix("self."))(odd) for source in own.scalars.values()]
    return Experts(name, cls, Gate(cls.__name__, pairing, tuple(map(float, settings))), own)


def _require_the_formula(stock: Any) -> None:
    """Two projections around the module's gate, summed by the routing weights, in both modes."""
    module = copy.deepcopy(stock).double()
    try:
        weights = weights_of(module)
    except AttributeError:
        raise NoMatch("its weights have other names than the interface gives them") from None
    count, width, _ = weights[1].weight.shape
    for scale, training in ((1.0, False), (50.0, False), (1.0, True)):
        with seeded():
            x = scale * torch.randn(9, width, dtype=torch.float64)
            shares, index = torch.rand(9, count, dtype=torch.float64).topk(min(count, 2))
            wanted = run(reference.mix, x, index, shares, *weights, stock_gate(module))
            if not close(run(module.train(training), x, index, shares), wanted):
                raise NoMatch("its experts aren't two projections around a gate")
