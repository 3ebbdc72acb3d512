"""Building blocks for the Layouts in `layers.py`."""

import copy
import inspect
from typing import Any

import torch
from torch import nn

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


def require_stock_arguments(layout: nn.Module) -> None:
    """Refuse a stock `forward` with other arguments: a renamed one would be lost in `**kwargs`."""
    stock: Any = type(layout).__bases__[0]
    classes: list[Any] = [type(layout), stock]
    # Unwrapped, since a decorator may add a deprecated name to the signature.
    ours, theirs = (list(inspect.signature(inspect.unwrap(c.forward)).parameters) for c in classes)
    if ours != theirs:
        raise ValueError(
            f"This kernel was written for a Transformers whose {stock.__name__} takes {ours[1:]}, "
            f"not {theirs[1:]}. Install the version on its card, or generate it again."
        )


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
            own_output_recorders(model)
            if rules := getattr(layout, "conversion_mapping", ()):
                models = [module for module, _ in holders if is_model(module)]
                registered[:] = register_once(rules, models, undo=registered, inside=inside)

    for_each_holder(layout, visit)
    accept_stock_names(layout, fusion=fusion)


def own_output_recorders(model: Any) -> None:
    """Give the model a copy of its class's table for `output_hidden_states`.

    Transformers is about to write our classes into it, which would break the stock models.
    """
    if "_can_record_outputs" not in vars(model):
        model._can_record_outputs = copy.deepcopy(model._can_record_outputs)
        for entry in (model._can_record_outputs or {}).values():
            for recorder in entry if isinstance(entry, list) else [entry]:
                if type(getattr(recorder, "target_class", None)) is tuple:
                    recorder.target_class = _Classes(recorder.target_class)


class _Classes(tuple):
    """A recorder may name several classes, but patching asks each recorder for one `__name__`."""

    __name__ = ""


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
