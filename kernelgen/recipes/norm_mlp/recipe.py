"""A norm fused with the MLP that it feeds."""

from collections.abc import Iterator
from dataclasses import replace

from ...core.card import Use
from ...core.errors import Refused
from ...plan import limits, rules
from ...plan.assumptions import relied_on, wiring
from ...plan.chain import Chain, first_parameter
from ...plan.facts import Facts
from ...plan.launches import stock_launches
from ...plan.probing import NoMatch, agreed
from ...plan.spec import KernelSpec, Recipe, Request, Rule
from ...plan.stock import skips_as_built, stock_as_code
from ..mlp.match import MERGED, Mlp, match_mlps, widths
from ..norm.match import Norm, match_norms


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    chain = request.chain
    assert chain is not None
    try:
        norm, mlp = _match(facts, chain)
    except NoMatch as reason:
        raise Refused(f"The norm-mlp recipe doesn't apply: {reason.args[0]}.") from None
    norm_name, mlp_name = chain.names
    stock = getattr(facts.modules[facts.paths_by_class[chain.parent_class][0]], mlp_name)
    first = mlp.after(request.keep_projections)

    moves = [
        Rule((f"{norm_name}.{old}",), f"{chain.host}.{new}")
        for old, new in ((norm.weight, "scale"), (norm.bias, "bias"))
        if old
    ]
    merges = mlp.merge_rules(stock, request.keep_projections)
    moves += [rule.under(f"{mlp_name}.", f"{chain.host}.") for rule in merges]
    kept = {path: _attribute(path) for path in (*(() if merges else first), *mlp.later)}
    for path, name in kept.items():
        moves += rules.moved(
            stock.get_submodule(path), f"{mlp_name}.{path}", f"{chain.host}.{name}"
        )

    # For one token, a weighted RMSNorm is fused into the first projection, if there is only one.
    one_launch = bool(norm.weight) and norm.op == "rms_norm" and len(first) == 1 and not norm.gives
    assumed = {
        "norm": relied_on(facts, chain.classes[0], handled=norm.handled, named=norm_name),
        "mlp": relied_on(facts, chain.classes[1], handled=mlp.handled, named=mlp_name),
        "parent": wiring(facts, chain),
    }
    skips = skips_as_built(mlp.skipped(stock), "self.stock_mlp")
    yield KernelSpec(
        recipe,
        Use(chain.key(), request.name or f"{norm.kind}MLP"),
        name=f"{norm.kind.lower()}-mlp",
        summary=f"fuses `{norm_name}` with `{mlp_name}` in every `{chain.parent_class.__name__}`.",
        context={
            "norm": norm,
            "mlp": mlp,
            "chain": chain,
            "assumed": assumed,
            "description": stock_as_code(assumed["mlp"], skips),
            "moved": [*mlp.first, *mlp.later],
            "first": [_attribute(path) for path in first],
            "later": [_attribute(path) for path in mlp.later],
            "merges": bool(merges),
            "kept": kept,
            "child": _from_mlp,
            "one_launch": one_launch,
            "input": first_parameter(chain.classes[chain.names.index(chain.host)]),
            "widths": widths(stock, mlp),
        },
        rules=tuple(rule for rule in moves if rule.sources != (rule.target,)),
        limits=(*limits.FUSION, *([limits.merged_names(mlp.first, MERGED)] if merges else [])),
    )


def _attribute(path: str) -> str:
    """The Layout's name for a layer of the MLP, which may be nested or have only an index."""
    return ("layer_" if path[0].isdigit() else "") + path.replace(".", "_")


def _from_mlp(path: str) -> str:
    return "mlp" + "".join(
        f"[{part}]" if part.isdigit() else f".{part}" for part in path.split(".")
    )


def _match(facts: Facts, chain: Chain) -> tuple[Norm, Mlp]:
    if len(chain.names) != 2:
        raise NoMatch("it takes exactly two modules, a norm and an MLP")
    layers = [facts.modules[path] for path in facts.paths_by_class[chain.parent_class]]
    try:
        norms = match_norms([getattr(layer, chain.names[0]) for layer in layers])
        agreed(
            [replace(norm, eps=0.0) if norm.eps_attribute else norm for norm in norms], "formula"
        )
    except NoMatch as reason:
        raise NoMatch(
            f"{chain.names[0]} isn't a supported norm, because {reason.args[0]}"
        ) from None
    try:
        return norms[0], match_mlps(facts, chain.classes[1])
    except NoMatch as reason:
        raise NoMatch(f"{chain.names[1]} isn't a supported MLP, because {reason.args[0]}") from None


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    ours = 2 if len(spec.context["first"]) == 1 else 4
    ours += not spec.context["one_launch"]
    return stock_launches(facts, paths) - ours * len(paths) // 2
