"""Letting `load_state_dict` take a stock checkpoint, which is how `Trainer` resumes.

Only `from_pretrained` runs a Layout's `conversion_mapping`; `Trainer` would skip what it moves.
"""

import functools
from typing import Any, NamedTuple, Optional

import torch
from torch import nn


class Move(NamedTuple):
    """Keys that end in `sources` load into the one that ends in `target`."""

    sources: list[str]
    target: str
    sizes: Optional[list[int]]  # of parts that may be unequal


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


def accept_stock_names(layout: nn.Module, owner: Optional[nn.Module] = None) -> None:
    """A module is shown only its own keys, so a fusion names its parent as the `owner`."""
    hook = functools.partial(_convert, moves_of(layout))
    (layout if owner is None else owner).register_load_state_dict_pre_hook(hook)


def _convert(moves: list[Move], owner: nn.Module, state: dict, prefix: str, *_: Any) -> None:
    own = owner.state_dict(prefix=prefix)
    foreign = [key for key in state if key.startswith(prefix) and key not in own]
    for sources, target, sizes in moves:
        stems = {key[: -len(end)] for key in foreign for end in sources if key.endswith(end)}
        for stem in stems:
            if len(sources) == 1:
                state[stem + target] = state.pop(stem + sources[0])
            elif stem + target in own:
                # A checkpoint in several files may bring the parts one at a time.
                merged = own[stem + target]
                held = merged.split(sizes or len(merged) // len(sources))
                parts = [state.pop(stem + end, part) for end, part in zip(sources, held)]
                device = parts[0].device if merged.is_meta else merged.device
                state[stem + target] = torch.cat([part.to(device) for part in parts])
