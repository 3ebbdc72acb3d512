"""A norm fused with the MLP that it feeds, alone or in a longer chain."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise, product

from torch import nn

from ...core.card import Use
from ...core.errors import Refused
from ...plan import limits, rules
from ...plan.assumptions import relied_on, wiring
from ...plan.chain import Chain, calls_in, first_parameter, label
from ...plan.compiling import compile_flag
from ...plan.facts import Facts
from ...plan.launches import stock_launches
from ...plan.names import package_name
from ...plan.probing import NoMatch, agreed
from ...plan.spec import KernelSpec, Recipe, Request, Rule
from ...plan.stock import skips_as_built, stock_as_code
from ..mlp.match import MERGED, Mlp, match_mlps, widths
from ..norm.match import Norm, match_norms

# The Layout uses these, so another module of the chain can't keep such a name there.
_OWN_NAMES = ("activation", "bias", "dropout", "eps", "inner_dropout", "mlp", "norm", "scale")


def plan(recipe: Recipe, facts: Facts, request: Request) -> Iterator[KernelSpec]:
    chain = request.chain
    assert chain is not None
    try:
        start, norm, mlp = _find_pair(facts, chain)
    except NoMatch as reason:
        raise Refused(f"The norm-mlp recipe doesn't apply: {reason.args[0]}.") from None
    norm_name, mlp_name = pair = chain.names[start : start + 2]
    classes, layers = dict(zip(chain.names, chain.classes, strict=True)), _layers(facts, chain)
    others = [name for name in chain.names if name not in pair]
    norms = _norms_among(facts, chain, others)
    stock = getattr(layers[0], mlp_name)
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
    taken = {*_OWN_NAMES, MERGED, norm.eps_attribute, *kept.values()}
    held = {name: f"other_{name}" if name in taken else name for name in others}
    for layer, name in product(layers, others):
        moves += rules.moved(getattr(layer, name), name, f"{chain.host}.{held[name]}")

    # For one token, a weighted RMSNorm is fused into the first projection, if there is only one.
    one_launch = bool(norm.weight) and norm.op == "rms_norm" and len(first) == 1 and not norm.gives
    assumed = {
        "norm": relied_on(facts, classes[norm_name], handled=norm.handled, named=norm_name),
        "mlp": relied_on(facts, classes[mlp_name], handled=mlp.handled, named=mlp_name),
        "parent": wiring(facts, chain),
    }
    skips = skips_as_built(mlp.skipped(stock), "self.stock_mlp")
    kinds = {norm_name: norm.kind, mlp_name: "MLP"} | {n: each.kind for n, each in norms.items()}
    words = [kinds.get(name, label(cls)) for name, cls in classes.items()]
    called = [name for name in others if name not in norms]
    summary = f"fuses `{norm_name}` with `{mlp_name}` in every `{chain.parent_class.__name__}`."
    summary += "".join(f" `{name}` is one launch." for name in norms)
    summary += "".join(f" It calls `{name}` as it is." for name in called)
    calls = [c for c in calls_in(facts, chain) if c.path.rpartition(".")[2] in called]
    yield KernelSpec(
        recipe,
        Use(chain.key(), request.name or "".join(words)),
        name=package_name("-".join(words).lower()),
        summary=summary,
        context={
            "norm": norm,
            "mlp": mlp,
            "chain": chain,
            "pair": pair,
            "before": chain.names[:start],
            "after": chain.names[start + 2 :],
            "held": held,
            "norms": norms,
            "norm_descriptions": {
                name: stock_as_code(
                    relied_on(facts, classes[name], handled=each.handled, named=name),
                    kind=f"type({held[name]})",
                )
                for name, each in norms.items()
            },
            "compiles": compile_flag(calls),
            "assumed": assumed,
            "description": stock_as_code(assumed["mlp"], skips),
            "moved": [*mlp.first, *mlp.later],
            "first": [_attribute(path) for path in first],
            "later": [_attribute(path) for path in mlp.later],
            "merges": bool(merges),
            "kept": kept,
            "child": _from_mlp,
            "one_launch": one_launch,
            "input": first_parameter(classes[chain.host]),
            "widths": widths(stock, mlp),
        },
        rules=tuple(rule for rule in dict.fromkeys(moves) if rule.sources != (rule.target,)),
        limits=(*limits.FUSION, *([limits.merged_names(mlp.first, MERGED)] if merges else [])),
    )


def _attribute(path: str) -> str:
    """The Layout's name for a layer of the MLP, which may be nested or have only an index."""
    return ("layer_" if path[0].isdigit() else "") + path.replace(".", "_")


def _from_mlp(path: str) -> str:
    return "mlp" + "".join(
        f"[{part}]" if part.isdigit() else f".{part}" for part in path.split(".")
    )


def _layers(facts: Facts, chain: Chain) -> list[nn.Module]:
    return [facts.modules[path] for path in facts.paths_by_class[chain.parent_class]]


def _find_pair(facts: Facts, chain: Chain) -> tuple[int, Norm, Mlp]:
    """The chain's first norm that feeds an MLP, and its place."""
    reasons = []
    for start, (first, second) in enumerate(pairwise(chain.names)):
        try:
            norm = _match_norm(facts, chain, first)
        except NoMatch as reason:
            reasons.append(f"{first} isn't a supported norm, because {reason.args[0]}")
            continue
        try:
            return start, norm, match_mlps(facts, chain.classes[start + 1])
        except NoMatch as reason:
            reasons.insert(0, f"{second} isn't a supported MLP, because {reason.args[0]}")
    raise NoMatch(reasons[0])


def _match_norm(facts: Facts, chain: Chain, name: str) -> Norm:
    norms = match_norms([getattr(layer, name) for layer in _layers(facts, chain)])
    agreed([replace(norm, eps=0.0) if norm.eps_attribute else norm for norm in norms], "formula")
    return norms[0]


def _norms_among(facts: Facts, chain: Chain, names: list[str]) -> dict[str, Norm]:
    found = {}
    for name in names:
        with suppress(NoMatch):
            found[name] = _match_norm(facts, chain, name)
    return found


def launches_saved(facts: Facts, spec: KernelSpec, paths: list[str]) -> int:
    ours = 2 if len(spec.context["first"]) == 1 else 4
    ours += (not spec.context["one_launch"]) + len(spec.context["norms"])
    fused = [*spec.context["pair"], *spec.context["norms"]]
    paths = [path for path in paths if path.rpartition(".")[2] in fused]
    return stock_launches(facts, paths) - ours * len(paths) // len(fused)
