"""The tensors in a module's nested arguments or results."""

from collections.abc import Callable
from typing import Any

import torch


def map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, tuple | list):
        rebuild = getattr(tree, "_make", type(tree))  # a named tuple takes its items one by one
        return rebuild([map_tensors(change, item) for item in tree])
    if isinstance(tree, dict):
        return {key: map_tensors(change, item) for key, item in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, tree)
    return found
