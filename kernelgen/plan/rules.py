"""Conversion rules: literal key endings that move the right weights and no others."""

from collections.abc import Iterable, Iterator, Sequence

from torch import nn
from transformers.conversion_mapping import WeightRenaming

from ..errors import Refused
from .facts import Facts
from .spec import Rule


def moved(module: nn.Module, old: str, new: str) -> list[Rule]:
    """Rules for a child whose weights all move from `old` to `new`."""
    return [Rule((f"{old}.{key}",), f"{new}.{key}") for key in module.state_dict()]


def merged(owner: nn.Module, parts: Sequence[str], name: str, sizes: str | None) -> list[Rule]:
    """Rules for linear children of `owner` that become one."""
    keys = owner.get_submodule(parts[0]).state_dict()
    return [Rule(tuple(f"{p}.{key}" for p in parts), f"{name}.{key}", sizes) for key in keys]


def for_class(facts: Facts, cls: type, local: Sequence[Rule]) -> tuple[Rule, ...] | None:
    """`local`, prefixed so as to reach every instance of `cls` and nothing else, if it can be."""
    paths = facts.paths_by_class[cls]
    keys = set(facts.skeleton.model.state_dict())
    moves = {
        f"{path}.{source}": f"{path}.{rule.target}"
        for path in paths
        for rule in local
        for source in rule.sources
        if f"{path}.{source}" in keys
    }
    for prefixes in _prefixes(paths):
        rules = tuple(rule.under(p, p) for p in prefixes for rule in local)
        if _moves_exactly(rules, keys, moves):
            return rules
    return None


def require_for_class(facts: Facts, cls: type, local: Sequence[Rule]) -> tuple[Rule, ...]:
    rules = for_class(facts, cls, local) if local else ()
    if rules is None:
        raise Refused(
            f"The weights of {cls.__name__} can't be told from other modules' by the ends of "
            "their names, so moving them would corrupt the checkpoint.",
            f"See the kernels that leave them in place: {facts.scan_command}",
        )
    return rules


def refuse_if_quantised(facts: Facts, rules: Iterable[Rule]) -> None:
    """A quantised layer stores scales and packed weights under names that no rule knows."""
    endings = tuple(source for rule in rules for source in rule.sources)
    weights = facts.skeleton.model.state_dict().items()
    if facts.quantised and any(key.endswith(endings) and w.ndim > 1 for key, w in weights):
        raise Refused(
            f"{facts.source.name} is stored quantised, and this kernel would move its weights.",
            f"Try: {facts.command('new', 'gated-mlp', '--keep-projections')}, or start from the "
            "unquantised model and quantise it as it loads.",
        )


def _prefixes(paths: Sequence[str]) -> Iterator[list[str]]:
    """Ways to name these modules by how their paths end, broadest first."""
    leaves = sorted({path.rpartition(".")[2] for path in paths})
    suffixes = (leaves[0][start:] for start in range(len(leaves[0]) - 2))
    if shared := next((s for s in suffixes if all(leaf.endswith(s) for leaf in leaves)), None):
        yield [f"{shared}."]
    for depth in (1, 2, 3):
        endings = sorted({".".join(path.split(".")[-depth:]) for path in paths})
        if any(part.isdigit() for ending in endings for part in ending.split(".")):
            return  # an index would tie the package to one depth of model
        yield [f"{e}." for e in endings if not any(e != o and e.endswith(o) for o in endings)]


def _moves_exactly(rules: Sequence[Rule], keys: set[str], moves: dict[str, str]) -> bool:
    """Runs Transformers' own matching over the true keys, on the way in and on the way out."""
    loading = [WeightRenaming(source, rule.target) for rule in rules for source in rule.sources]
    saving = [WeightRenaming(rule.target, rule.sources[0]) for rule in reversed(rules)]

    def renamed(key: str, renamings: list[WeightRenaming]) -> str:
        for renaming in renamings:
            key = renaming.rename_source_key(key)[0]
        return key

    return all(renamed(key, loading) == moves.get(key, key) for key in keys) and all(
        moves.get(back := renamed(new, saving), back) == new and back in keys
        for new in (moves.get(key, key) for key in keys)
    )
