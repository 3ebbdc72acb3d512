"""Conversion rules, which match the ends of checkpoint keys and must move only the right ones."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import WeightRenaming

from ..core.errors import Refused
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
    """`local` with prefixes that match every instance of `cls` and nothing else, or None."""
    paths = facts.paths_by_class[cls]
    keys = set(facts.skeleton.model.state_dict())
    if (found := _for_paths(paths, keys, local)) is not None:
        return found
    if not (home := _inner_model(facts, paths)):
        return None
    inner_keys = {key.removeprefix(home) for key in keys if key.startswith(home)}
    return _for_paths([path.removeprefix(home) for path in paths], inner_keys, local)


def confined(facts: Facts, paths: Collection[str], rules: Sequence[Rule]) -> tuple[Rule, ...]:
    """The rules of a kernel at `paths`, kept to its inner model if they would match outside it."""
    home = _inner_model(facts, paths) if rules else ""
    if not home:
        return tuple(rules)
    endings = tuple(end for rule in rules for end in (*rule.sources, rule.target))
    outside = (key for key in facts.skeleton.model.state_dict() if not key.startswith(home))
    if not any(key.endswith(endings) for key in outside):
        return tuple(rules)
    # Transformers looks a merge up by its source's text, so a tower's must be spelt differently.
    is_tower = not any(call.path.startswith(home) for call in facts.main_calls)
    dot = "." * (is_tower and any(len(rule.sources) > 1 for rule in rules))
    return tuple(replace(rule.under(dot, dot), inside=True) for rule in rules)


def _inner_model(facts: Facts, paths: Collection[str]) -> str:
    """The prefix of the innermost model around all `paths`, if it is of a type of its own."""
    models = [(f"{p}.", m) for p, m in facts.modules.items() if isinstance(m, PreTrainedModel)]
    homes = {
        max((prefix for prefix, _ in models if path.startswith(prefix)), key=len, default="")
        for path in paths
    }
    if len(homes) != 1 or not (home := homes.pop()):
        return ""
    around = [m.config.model_type for prefix, m in models if home.startswith(prefix)]
    return home if [facts.model_type, *around].count(around[-1]) == 1 else ""


def _for_paths(
    paths: Sequence[str], keys: set[str], local: Sequence[Rule]
) -> tuple[Rule, ...] | None:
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
