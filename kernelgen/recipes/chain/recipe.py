"""Any chain of siblings: kernels derived from their code, or else calls to them in order."""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from ...core.card import Use
from ...core.errors import Refused
from ...deriving.forward import rewrite, variables_of
from ...deriving.layer import LayerCode, op_name, with_kernels
from ...plan import limits, rules
from ...plan.assumptions import wiring
from ...plan.chain import Chain, calls_in, first_input, first_parameter, label
from ...plan.compiling import compiles_whole
from ...plan.facts import Facts
from ...plan.names import package_name
from ...plan.probing import NoMatch
from ...plan.spec import KernelSpec, Recipe, Request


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
    code = _derived(facts, chain, layer) if recipe.name == "derived-chain" else None
    slow = f"`{layer}` calls the stock modules in turn: it is no faster than they are yet."
    speed = code.limits if code else (slow,)
    # Some models initialise `module.weight` for every class with "Norm" in its name.
    weighted = [name for name in chain.names if hasattr(getattr(parents[0], name), "weight")]
    yield KernelSpec(
        recipe,
        Use(chain.key(), layer),
        name=package_name(layer),
        summary=f"fuses `{'`, `'.join(chain.names)}` in every `{chain.parent_class.__name__}`.",
        context={
            "chain": chain,
            "input": first_parameter(chain.classes[chain.names.index(chain.host)]),
            "weighted": weighted[0] if weighted and "Norm" in layer else None,
            "wiring": wiring(facts, chain),
            "code": code,
            "source": code and ast.unparse(code.forward),
            "can_compile": (
                code.can_compile if code else all(map(compiles_whole, calls_in(facts, chain)))
            ),
        },
        rules=tuple(moves),
        limits=(*speed, *limits.FUSION),
        notes=(*(code.stayed if code else ()), *speed),
        own_files=code.files if code else {},
    )


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    code, chain = spec.context["code"], spec.context["chain"]
    return code.launches_saved * len(paths) // len(chain.names) if code else 0


def _derived(facts: Facts, chain: Chain, layer: str) -> LayerCode:
    calls = calls_in(facts, chain)
    host = calls[chain.names.index(chain.host)]
    x, *others = inspect.signature(host.module.forward).parameters.values()
    given = variables_of(host.module, host.args, host.kwargs)
    # The Layout has the same children as the layer that holds the chain now.
    variables: dict[str, Any] = {
        "self": facts.twin.model.get_submodule(host.path.rpartition(".")[0])
    }
    variables[x.name] = first_input(calls[0])
    if all(p.kind is p.POSITIONAL_OR_KEYWORD and p.default in (p.empty, None) for p in others):
        declared = "".join(f", {p.name}: Any{' = None' * (p.default is None)}" for p in others)
        passed = "".join(f", {p.name}" for p in others)
        variables |= {p.name: given[p.name] for p in others}
    else:
        declared, passed = ", *args: Any, **kwargs: Any", ", *args, **kwargs"
        keywords = {name: value for name, value in host.kwargs.items() if name != x.name}
        variables |= {"args": host.args[1:], "kwargs": keywords}
    steps = [f"self.{name}({x.name}{passed * (name == chain.host)})" for name in chain.names]
    body = [*(f"{x.name} = {step}" for step in steps[:-1]), f"return {steps[-1]}"]
    source = f"def forward(self, {x.name}: Tensor{declared}) -> Any: {'; '.join(body)}"
    forward: Any = ast.parse(source).body[0]
    try:
        return with_kernels(rewrite(forward, {}, [variables], op_name(layer, forward), ""), calls)
    except NoMatch as reason:
        names = " and ".join(chain.names)
        raise Refused(f"Can't derive a kernel for {names}: {reason.args[0]}.") from None
