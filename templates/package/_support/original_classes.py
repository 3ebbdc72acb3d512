"""`kernelize`, for classes that belong to no model of Transformers."""

from collections.abc import Mapping
from types import MethodType, ModuleType
from typing import Any

from torch import nn

from .original_code import base_named


def bind_layers(holder: Any, layers: ModuleType, mapping: Mapping[str, str]) -> Any:
    """Give each module of a class in `mapping` its layer's `forward`, as the loader does."""
    if not isinstance(holder, nn.Module):
        raise ValueError(f"kernelize takes an nn.Module, and this is a {type(holder).__name__}.")
    chosen, obstacles = {}, []
    for key, name in mapping.items():
        forward = getattr(layers, name).forward
        for module in holder.modules():
            if base_named(module, key) is not None:
                if obstacle := _obstacle(module, forward):
                    obstacles.append(obstacle)
                else:
                    chosen[module] = forward
    if not chosen:
        kind, keys = type(holder).__name__, ", ".join(mapping) or "they are functions"
        obstacles.append(f"{kind} has nothing that these kernels replace ({keys}).")
        raise ValueError(obstacles[0])
    for module, forward in chosen.items():
        module.forward = MethodType(forward, module)
    return holder


def _obstacle(module: nn.Module, forward: Any) -> str:
    kind = type(module).__name__
    own = getattr(module.forward, "__func__", None)
    if own is not type(module).forward and not hasattr(own, "kernel"):
        return f"This {kind} has been given another `forward`, which a kernel would undo."
    watched = getattr(getattr(forward, "stock", None), "code", None)
    if watched and (path := watched.changed_path(module)):
        return f"{kind}.{path} isn't the code that this kernel was made from. Generate it again."
    return ""
