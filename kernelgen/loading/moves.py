"""Where a package's Layouts have put each weight of the stock model."""

import copy
from collections import defaultdict
from typing import Any

from torch import nn
from transformers import Concatenate


def moved_weights(model: nn.Module, stock: nn.Module) -> dict[str, tuple[str, ...]]:
    """Each new name in `model`, with the stock weights that make it, in the order of their rows."""
    rules, own = _rules(model), set(model.state_dict())
    parts = defaultdict(list)
    for key in stock.state_dict():
        if key not in own:
            name, position = _follow(key, rules, own)
            parts[name].append((position, key))
    return {name: tuple(key for _, key in sorted(found)) for name, found in parts.items()}


def only_stacks_rows(model: nn.Module) -> bool:
    """Whether every rule does no more than rename weights, or put one's rows under another's."""
    operations = [op for rule in _rules(model) for op in getattr(rule, "operations", ())]
    return all(isinstance(op, Concatenate) and op.dim == 0 for op in operations)


def _rules(model: nn.Module) -> list[Any]:
    """The Layouts' rules, most specific first. They are copies: a rule records each use."""
    classes = dict.fromkeys(type(module) for module in model.modules())
    rules = [copy.deepcopy(r) for cls in classes for r in getattr(cls, "conversion_mapping", ())]
    return sorted(rules, key=lambda rule: -len(rule.source_patterns[0]))


def _follow(key: str, rules: list[Any], own: set[str]) -> tuple[str, int]:
    position = 0
    for rule in rules:
        if key in own:
            break
        key, pattern = rule.rename_source_key(key)
        if pattern is not None and len(rule.source_patterns) > 1:
            position = rule.source_patterns.index(pattern)
    return key, position
