"""Choosing the few layers that show every kind of layer, and a config that has only those."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from .fields import Values, Where, is_count, parts

LAYER_COUNT = re.compile(
    r"(conf_)?num_(hidden_|encoder_|decoder_|global_)?layers|n_layers?|(en|de)coder_layers"
    r"|depth|num_blocks|num_layers_per_stack"
)
LAYER_INDICES = re.compile(r".*(layers|_idxs|layer_ids|_indexes|_indices)")
FIRST_LAYERS = re.compile(r"first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers")
LAST_LAYERS = re.compile(r"num_kv_shared_layers")
BACKBONE_STAGES = ("stage_names", "out_features", "out_indices")  # derived from the count
POSITION = re.compile(r".*(layer_?(idx|id|index|num|number)|block_(idx|id|index))")
# An attribute with more distinct values than this varies with depth, and defines no layer kind.
MOST_KINDS = 4
_CONFIG = "<config>"  # in place of a path, for what only the config says about a layer

Traits = dict[tuple[str, str], Hashable]


@dataclass(frozen=True)
class Stack:
    """The layers that one field of the config counts."""

    where: Where
    field: str
    paths: tuple[str, ...]  # of the module lists that hold them
    layers: tuple[Traits, ...]
    needed: tuple[int, ...]
    runs: bool  # True for the main model. A tower's layers need only match in structure

    def choices(self) -> tuple[tuple[int, ...], ...]:
        """Sets of layers to try, fewest first. "Every fourth layer" needs consecutive layers."""
        count, last = len(self.layers), self.needed[-1]
        with_final = sorted({*self.needed, count - 1})
        runs = (last + 1, min(2 * last + 4, count), count)
        return self.needed, tuple(with_final), *(tuple(range(run)) for run in runs)

    def shown_by(self, model: nn.Module, kept: Sequence[int]) -> bool:
        """Whether the layers of `model` match the true layers `kept`, apart from their sizes."""
        lists = [model.get_submodule(path) for path in self.paths]
        if any(len(layers) != len(kept) for layers in lists):
            return True  # the field doesn't count these after all
        small = [_traits(lists, index) for index in range(len(kept))]
        true = [{k: v for k, v in self.layers[index].items() if k[0] != _CONFIG} for index in kept]
        if any(_structure(a) != _structure(b) for a, b in zip(small, true, strict=True)):
            return False
        if not self.runs or len(kept) == len(self.layers):  # with all of them, no kind is lost
            return True
        # What differed must still differ, unless it is a size that shrank to one value.
        before, after = _values(true), _values(small)
        return all(len(after[k]) > 1 or not after[k] < seen for k, seen in before.items())


def find_stacks(
    model: nn.Module, config: PreTrainedConfig, values: Values, main: Where
) -> list[Stack]:
    """Every stack of layers in the true-size `model`."""
    stacks = []
    for where, part in parts(values):
        owner = config
        for key in where:
            owner = getattr(owner, key)
        for field, count in part.items():
            if not (LAYER_COUNT.fullmatch(field) and is_count(count)):
                continue
            lists = dict(_layer_lists(model, type(owner), count))
            if field == "num_hidden_layers" and _is_looped(part):
                continue
            layers = [_traits(list(lists.values()), index) for index in range(count)]
            for key, value in part.items():
                if _is_per_layer(key, value, count):
                    for traits, item in zip(layers, value, strict=True):
                        traits[_CONFIG, key] = repr(item)
                elif where != main and _is_indices(key, value):  # such as feature layers
                    for index, traits in enumerate(layers):
                        traits[_CONFIG, key] = index in value
            stacks.append(
                Stack(where, field, tuple(lists), tuple(layers), _cover(layers), where == main)
            )
    return stacks


def keep_layers(part: Values, field: str, kept: Sequence[int]) -> None:
    """Edit one part of a config so that it has only the layers `kept`."""
    count = part[field]
    if len(kept) == count:
        return
    looped = _is_looped(part)
    for key, value in part.items():
        if key == "per_layer_config" and value:
            overrides = {int(index): fields for index, fields in value.items()}
            part[key] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
        elif _is_per_layer(key, value, count):
            part[key] = [value[index] for index in kept]
        elif _is_indices(key, value):
            part[key] = [new for new, old in enumerate(kept) if old in value]
        elif FIRST_LAYERS.fullmatch(key) and is_count(value):
            part[key] = sum(index < value for index in kept)
        elif LAST_LAYERS.fullmatch(key) and is_count(value):
            part[key] = sum(index >= count - value for index in kept)
        elif looped and key == "num_hidden_layers":
            part[key] = value // count * len(kept)
    part[field] = len(kept)
    for key in BACKBONE_STAGES:
        part.pop(key, None)


def _is_looped(part: Values) -> bool:
    """Whether `num_hidden_layers` counts passes through a shorter stack."""
    return is_count(part.get("num_layers_per_stack"))


def _is_indices(key: str, value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(LAYER_INDICES.fullmatch(key))
        and all(type(item) is int for item in value)
        and len(set(value)) == len(value)
    )


def _is_per_layer(key: str, value: Any, count: int) -> bool:
    if not isinstance(value, list) or len(value) != count or _is_indices(key, value):
        return False
    return not key.endswith(("token_id", "architectures"))


def _layer_lists(
    module: nn.Module, config_class: type, count: int, path: str = "", owned: bool = False
) -> Iterator[tuple[str, nn.ModuleList]]:
    if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
        owned = type(config) is config_class
    if isinstance(module, nn.ModuleList):
        if owned and len(module) == count:
            yield path, module
        return
    for name, child in module.named_children():
        yield from _layer_lists(child, config_class, count, f"{path}.{name}".lstrip("."), owned)


def _traits(lists: Sequence[nn.ModuleList], index: int) -> Traits:
    """The classes, plain attributes and parameter shapes of one layer."""
    traits: Traits = {}
    for number, layers in enumerate(lists):
        for path, module in layers[index].named_modules(prefix=str(number)):
            if re.search(r"\.[1-9]\d*\b", path):
                continue  # look only at a list's first item: a twin has fewer experts, say
            traits[path, "class"] = type(module).__name__
            for name, value in vars(module).items():
                plain = value is None or isinstance(value, int | float | str)
                if plain and name[0] != "_" and name != "training" and not POSITION.fullmatch(name):
                    traits[path, name] = value
            for name, parameter in module.named_parameters(recurse=False):
                traits[path, name] = tuple(parameter.shape)
    return traits


def _structure(traits: Traits) -> Traits:
    """The traits that shrinking leaves alone."""
    return {
        key: value if value is None or isinstance(value, bool | str) else "a size"
        for key, value in traits.items()
    }


def _values(layers: Sequence[Traits]) -> dict[tuple[str, str], set[Hashable]]:
    values = defaultdict(set)
    for traits in layers:
        for key, value in traits.items():
            values[key].add(value)
    return values


def _cover(layers: Sequence[Traits]) -> tuple[int, ...]:
    """The first layer of each kind, and enough to show two values of what varies with depth."""
    gradual = {key for key, seen in _values(layers).items() if len(seen) > MOST_KINDS}
    firsts: dict[Hashable, int] = {}
    for index, traits in enumerate(layers):
        firsts.setdefault(frozenset(t for t in traits.items() if t[0] not in gradual), index)
    kept = set(firsts.values())
    for key in sorted(gradual):
        seen = {layers[index][key] for index in kept if key in layers[index]}
        if len(seen) < 2:
            kept.add(next(i for i, t in enumerate(layers) if key in t and t[key] not in seen))
    if len(kept) == 1 and len(layers) > 1:
        kept.add(1)
    return tuple(sorted(kept))
