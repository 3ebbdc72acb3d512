"""Building blocks for the Layouts in `layers.py`."""

import inspect
from typing import Any

import torch
from torch import nn

from .rule_registry import register_once
from .stock_names import Move, accept_stock_names, moves_of


def merged_linear(*parts: nn.Linear, bias: bool) -> nn.Linear:
    """One layer whose outputs are those of `parts`, side by side. The checkpoint fills it."""
    if any((part.bias is not None) != bias for part in parts):
        had = "had" if bias else "had no"
        raise ValueError(f"This kernel was written for a model whose projections {had} biases.")
    weight = parts[0].weight
    outputs = sum(part.out_features for part in parts)
    return nn.Linear(parts[0].in_features, outputs, bias, weight.device, weight.dtype)


def require_stock_arguments(layout: nn.Module) -> None:
    """A keyword that Transformers has renamed would vanish into `**kwargs`, the cache with it."""
    stock: Any = type(layout).__bases__[0]
    classes: list[Any] = [type(layout), stock]
    ours, theirs = (list(inspect.signature(c.forward).parameters) for c in classes)
    if ours != theirs:
        raise ValueError(
            f"This kernel was written for a Transformers whose {stock.__name__} takes {ours[1:]}, "
            f"not {theirs[1:]}. Install the version on its card, or generate it again."
        )


def join_model(layout: nn.Module, *, fusion: bool = False) -> None:
    """Tell the model that is being built where `layout` has moved its weights.

    Resuming, tensor parallelism and `device_map` all go by names. This changes no other model.
    """
    builders = [module for module in _under_construction() if module is not layout]
    parent = builders[0] if fusion and builders else layout
    accept_stock_names(layout, parent)
    models = [module for module in builders if hasattr(module, "base_model_prefix")]
    for model in models:
        _keep_whole(model, type(parent))
        _move_plan(model.config, moves_of(layout))
    if models:
        register_once(getattr(layout, "conversion_mapping", ()), models)


def _under_construction() -> list[Any]:
    """Innermost first. Transformers hands a Layout neither its parent nor its model."""
    modules, frame = [], inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "from_pretrained":
        if "init" in frame.f_code.co_name and isinstance(frame.f_locals.get("self"), nn.Module):
            modules.append(frame.f_locals["self"])
        frame = frame.f_back
    return modules


def _keep_whole(model: Any, cls: type) -> None:
    """`device_map` and FSDP know a layer by the name of its class, and `cls` has a new one."""
    stock, names = cls.__bases__[0].__name__, model._no_split_modules or ()
    if stock in names:
        model._no_split_modules = {cls.__name__ if name == stock else name for name in names}


def _move_plan(config: Any, moves: list[Move]) -> None:
    """Give this config, and not its class, a tensor parallel plan with the new names."""
    if not config.base_model_tp_plan:
        return
    plan = {_renamed(key, moves): style for key, style in config.base_model_tp_plan.items()}
    merges = [move for move in moves if len(move.sources) > 1]
    for move in merges:
        # Transformers packs two equal halves only: without a bias, and without FSDP on top.
        packs = (
            torch.__version__ >= "2.13"  # before, DTensor can't gather such a weight
            and move.sizes is None
            and len(move.sources) == 2
            and not any(other.target.endswith(".bias") for other in merges)
            and getattr(getattr(config, "distributed_config", None), "dp_size", 1) == 1
        )
        _merge_entries(plan, [_layer(end) for end in move.sources], _layer(move.target), packs)
    config.base_model_tp_plan = plan


def _renamed(key: str, moves: list[Move]) -> str:
    """A plan's key names a layer or a parameter."""
    for (source, *others), target, _ in moves:
        for old, new in ((source, target), (_layer(source), _layer(target))):
            if not others and key.endswith(old) and not key.endswith(new):
                return key.removesuffix(old) + new
    return key


def _merge_entries(plan: dict[str, str], parts: list[str], merged: str, packs: bool) -> None:
    for stem in [key.removesuffix(parts[0]) for key in plan if key.endswith(parts[0])]:
        styles = {plan.pop(stem + part, None) for part in parts}
        if packs and styles == {"colwise"}:
            plan[stem + merged] = "packed_colwise"  # a rank has the same rows of both halves
            continue
        # The weight is sharded and its output gathered, so what follows sees whole activations.
        for key in [key for key in plan if key.startswith(f"{_layer(stem + merged)}.")]:
            if "rowwise" in plan.pop(key):
                plan[key] = "rowwise_split_input"
        plan[stem + merged] = "colwise_gather_output"


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
