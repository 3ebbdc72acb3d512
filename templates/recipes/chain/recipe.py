"""Any chain of siblings, composed as it is."""

from collections.abc import Iterator

from kernelgen.card import Use
from kernelgen.plan import limits, rules
from kernelgen.plan.catalog import Recipe
from kernelgen.plan.chain import first_parameter, label
from kernelgen.plan.facts import Facts
from kernelgen.plan.names import package_name
from kernelgen.plan.spec import KernelSpec, Request


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    chain = request.chain
    assert chain is not None
    layer = request.name or "Fused" + "".join(map(label, chain.classes))
    parents = [facts.modules[path] for path in facts.paths_by_class[chain.parent_class]]
    moves = dict.fromkeys(
        rule
        for parent in parents
        for name in chain.names
        for rule in rules.moved(getattr(parent, name), name, f"{chain.host}.{name}")
    )
    slow = f"`{layer}` calls the stock modules in turn: it is no faster than they are yet."
    # Some models initialise any class with a norm's name through its `weight`.
    weighted = [name for name in chain.names if hasattr(getattr(parents[0], name), "weight")]
    yield KernelSpec(
        recipe,
        Use(chain.key(), layer),
        name=package_name(layer),
        summary=f"fuses `{'`, `'.join(chain.names)}` in every `{chain.parent_class.__name__}`.",
        ops={},
        context={
            "chain": chain,
            "input": first_parameter(chain.classes[chain.names.index(chain.host)]),
            "weighted": weighted[0] if weighted and "Norm" in layer else None,
        },
        rules=tuple(moves),
        limits=(slow, *limits.FUSION),
        notes=(slow,),
    )
