"""Dividing a model's work into parts that don't overlap, and ranking them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, astuple, dataclass

from torch import nn
from transformers import PreTrainedModel

from ..model.hub_defaults import major_defaults
from ..model.work import SDPA, Place, Work
from ..plan.facts import Facts

# Their modules count as part of the module that calls them, unless they are norms.
_BUILDING_BLOCKS = ("torch.", "transformers.activations", "transformers.pytorch_utils")


@dataclass(frozen=True)
class Shares:
    """Fractions of one forward pass."""

    work: float  # the mean of the other three
    bytes: float
    arithmetic: float
    launches: float


@dataclass(frozen=True)
class Part(Shares):
    name: str  # a class, a function, or a layer of the model itself such as `lm_head`
    count: int
    recipes: tuple[str, ...]  # those that cover it
    other_kernel: str | None  # where its kernel comes from without kernelgen


def rank(
    facts: Facts, work: Mapping[Place, Work], covered: Mapping[str, Sequence[str]]
) -> tuple[tuple[Part, ...], Shares | None]:
    """The parts, largest first, and what no recipe covers.

    `covered` gives the recipes for each module's path, and for each function's name.
    """
    if not work:
        return (), None
    modules = {"": facts.skeleton.model, **facts.modules}
    others = {SDPA: "PyTorch", **major_defaults(modules[""])}
    sums: dict[tuple[str, bool], Work] = defaultdict(Work)
    recipes: dict[tuple[str, bool], set[str]] = defaultdict(set)
    owners, kernels = defaultdict(set), {}
    for (path, function), own in work.items():
        name, owner = _part_of(modules, path)
        covering = covered.get(owner, ())
        # A function is a part of its own if its kernel isn't that of the module which calls it.
        if function and (function in others or (function in covered and not covering)):
            name, owner, covering = function, path, covered.get(function, ())
        key = name, bool(covering)
        sums[key] += own
        owners[key].add(owner)
        recipes[key].update(covering)
        registered = getattr(modules[owner], "kernel_layer_name", "")
        kernels[key] = others.get(name) or others.get(registered)

    total = sum(work.values(), Work())
    parts = [
        Part(
            **asdict(_shares(own, total)),
            name=key[0],
            count=len(owners[key]),
            recipes=tuple(sorted(recipes[key])),
            other_kernel=kernels[key],
        )
        for key, own in sums.items()
    ]
    untouched = sum((own for (_, is_covered), own in sums.items() if not is_covered), Work())
    return tuple(sorted(parts, key=lambda part: -part.work)), _shares(untouched, total)


def _part_of(modules: Mapping[str, nn.Module], path: str) -> tuple[str, str]:
    """The name of the part that the module at `path` belongs to, and the path of its owner."""
    module = modules[path]
    is_norm = {weight.ndim for weight in module.parameters()} == {1}
    if is_norm or not type(module).__module__.startswith(_BUILDING_BLOCKS):
        return type(module).__name__, path
    parent, _, name = path.rpartition(".")
    if isinstance(modules[parent], PreTrainedModel):
        return name, path
    return _part_of(modules, parent)


def _shares(own: Work, total: Work) -> Shares:
    shares = [part / whole for part, whole in zip(astuple(own), astuple(total), strict=True)]
    return Shares(sum(shares) / len(shares), *shares)
