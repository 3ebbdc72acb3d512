"""Keeping to the stock checkpoint format where Transformers doesn't run a Layout's rules.

It runs `conversion_mapping` only in the root model's `from_pretrained` and `save_pretrained`. This
adds `load_state_dict`, which is how `Trainer` resumes, and an inner model's `save_pretrained`.
"""

import functools
from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor, nn

from .holders import Holder, for_each_holder, is_model
from .imports import explained_imports, require_imports


class Move(NamedTuple):
    """Keys that end in `sources` load into the one that ends in `target`."""

    sources: list[str]
    target: str
    sizes: Optional[list[int]]  # the row count of each source, if they can differ


def moves_of(layout: nn.Module) -> list[Move]:
    """The rules of `layout` that rename a weight or concatenate several."""
    moves = []
    for rule in getattr(layout, "conversion_mapping", ()):
        operations = getattr(rule, "operations", ())
        if all(hasattr(operation, "sizes") for operation in operations):
            sizes = operations[0].sizes if operations else None
            counts = getattr(layout, sizes) if sizes else None
            moves.append(Move(rule.source_patterns, rule.target_patterns[0], counts))
    return moves


def accept_stock_names(layout: nn.Module, *, fusion: bool = False) -> None:
    """A fusion moves weights between siblings, so its hook goes on their parent."""
    require_imports()
    if not getattr(layout, "conversion_mapping", ()):
        return
    hook = functools.partial(_convert, moves_of(layout))

    def visit(layout: nn.Module, holders: list[Holder]) -> None:
        if fusion and len(holders) == 1:
            holders[0].module.register_load_state_dict_pre_hook(hook)
        if is_model(holders[-1].module):
            _save_inner_models_as_stock(layout, holders)

    if not fusion:
        layout.register_load_state_dict_pre_hook(hook)
    for_each_holder(layout, visit)


def _convert(
    moves: list[Move],
    owner: nn.Module,
    state: dict,
    prefix: str,
    metadata: Any,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    own = owner.state_dict(prefix=prefix)
    foreign = [key for key in state if key.startswith(prefix) and key not in own]
    for sources, target, sizes in moves:
        stems = {key[: -len(end)] for key in foreign for end in sources if key.endswith(end)}
        if foreign:  # this is a stock checkpoint, so name what it lacks as the stock model would
            stems |= {key[: -len(target)] for key in own if key.endswith(target)}
        for stem in sorted(stems):
            keys, moved = [stem + end for end in sources], stem + target
            if moved in state:
                continue
            if moved in own:
                rows = sizes or (len(own[moved]) // len(keys) if len(keys) > 1 else None)
                held = own[moved].split(rows) if rows else [own[moved]]
                _join(state, dict(zip(keys, held)), moved, missing, errors)
            elif len(keys) == 1 and keys[0] in state:  # a Layout further in moves it again
                state[moved] = state.pop(keys[0])
    errors += [*_under_moved_layers(moves, [key for key in foreign if key in state], own)][:1]


def _under_moved_layers(moves: list[Move], leftover: list[str], own: dict) -> Iterator[str]:
    """PEFT loads an adapter with `strict=False`, so it would drop these with only a warning."""
    layers = {f"{source.rpartition('.')[0]}." for move in moves for source in move.sources} - {"."}
    for key, layer in product(leftover, sorted(layers)):
        stem, found, rest = key.partition(layer)
        if "." in rest and not any(name.startswith(stem + found) for name in own):
            yield (
                f"{key} is for a layer that a kernel has moved. To load an adapter of the stock "
                "model, use kernelgen.from_pretrained(..., adapter=...), or merge it first."
            )


def _join(
    state: dict, held: dict[str, Tensor], moved: str, missing: list[str], errors: list[str]
) -> None:
    """Replace the stock keys in `state` by `moved`. `held` has the model's current value of each.

    A missing part keeps its value, because a checkpoint in several files may bring it later.
    """
    absent = [key for key in held if key not in state]
    if any(held[key].is_meta for key in absent):
        return  # there is no value to keep, so Torch reports the whole weight as missing
    missing += absent
    parts = []
    for key, old in held.items():
        new = state.pop(key, old)
        if new.shape != old.shape:
            errors.append(
                f"size mismatch for {key}: copying a param with shape {new.shape} from checkpoint, "
                f"the shape in current model is {old.shape}."
            )
            new = old
        parts.append(new)
    if len(parts) > 1:
        device = next(t.device for t in (*held.values(), *parts, torch.empty(0)) if not t.is_meta)
        parts = [torch.cat([part.to(device) for part in parts])]
    state[moved] = parts[0]


def _save_inner_models_as_stock(layout: nn.Module, holders: list[Holder]) -> None:
    """Give each inner model the rules to reverse on saving. Loading gives them to the root only."""
    with explained_imports():
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

    for depth, (model, _) in enumerate(holders[:-1]):
        if not is_model(model):
            continue
        if getattr(model, "_weight_conversions", None) is None:
            rules = get_model_conversion_mapping(model, add_legacy=False)
            model._weight_conversions = [r for r in rules if not isinstance(r, PrefixChange)]
        path = [holder.child for holder in reversed(holders[depth + 1 :])]
        known = [rule.source_patterns for rule in model._weight_conversions]
        ours = (_from_inside(rule, path) for rule in layout.conversion_mapping)
        model._weight_conversions += [rule for rule in ours if rule.source_patterns not in known]


def _from_inside(rule: Any, path: list[str]) -> Any:
    """`rule` for the inner model at `path`, where `model.norm.weight` is just `norm.weight`."""
    ends = rule.source_patterns, rule.target_patterns
    for start in range(len(path)):
        outside = ".".join(path[start:]) + "."
        if all(pattern.startswith(outside) for patterns in ends for pattern in patterns):
            inside = [["^" + p.removeprefix(outside) for p in patterns] for patterns in ends]
            return type(rule)(*inside, *([rule.operations] if hasattr(rule, "operations") else []))
    return rule
