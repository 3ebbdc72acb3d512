"""Building blocks for a Layout that renames or merges weights."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .assumptions import require_values
from .holders import Holder, for_each_holder, is_model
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


def require_wiring(layout: nn.Module, values: Mapping[str, Any]) -> None:
    """`require_values` for a fusion's parent, whose settings decide what it does with the result.

    No stock code can run in their place, so another value is an error, at loading or at a call.
    """

    def visit(_: nn.Module, holders: list[Holder]) -> None:
        if len(holders) == 1:
            require_values(holders[0].module, values)
            holders[0].module.register_forward_pre_hook(functools.partial(_check_wiring, values))

    for_each_holder(layout, visit)


def _check_wiring(values: Mapping[str, Any], parent: nn.Module, args: tuple) -> None:
    require_values(parent, values)


def join_model(layout: nn.Module, *, fusion: bool = False) -> None:
    """Tell the model that is being built about `layout`, and where it has moved its weights.

    Resuming, tensor parallelism and `device_map` find weights by name. No other model changes.
    """
    registered: list[Any] = []
    inside = getattr(layout, "rules_stay_inside", False)

    def visit(layout: nn.Module, holders: list[Holder]) -> None:
        model = holders[-1].module
        if is_model(model):
            _keep_whole(model, type(holders[0].module if fusion else layout))
            _move_plan(model.config, moves_of(layout))
            if rules := getattr(layout, "conversion_mapping", ()):
                models = [module for module, _ in holders if is_model(module)]
                registered[:] = register_once(rules, models, undo=registered, inside=inside)

    for_each_holder(layout, visit)
    accept_stock_names(layout, fusion=fusion)


def _keep_whole(model: Any, cls: type) -> None:
    """Keep a fused layer in one piece: `device_map` and FSDP list such layers by class name."""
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
        # `packed_colwise` only works for two equal halves, with no bias and no FSDP.
        packs = (
            torch.__version__ >= "2.13"  # an older DTensor can't gather such a weight
            and move.sizes is None
            and len(move.sources) == 2
            and not any(other.target.endswith(".bias") for other in merges)
            and getattr(getattr(config, "distributed_config", None), "dp_size", 1) == 1
        )
        _merge_entries(plan, [_layer(end) for end in move.sources], _layer(move.target), packs)
    config.base_model_tp_plan = plan


def _renamed(key: str, moves: list[Move]) -> str:
    """A key of the plan, which names a layer or a parameter, after the renames in `moves`."""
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
