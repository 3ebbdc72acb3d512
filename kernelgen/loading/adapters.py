"""Putting a PEFT adapter on a model whose kernels have moved or merged the layers it adapts."""

import copy
import dataclasses
import math
import re
import tempfile
from dataclasses import dataclass
from importlib import util
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from ..core.errors import Refused, UsageError, one_line
from ..core.project import StrPath
from .moves import moved_weights, only_stacks_rows

_PREFIX = "base_model.model."
_DOWN, _UP = "lora_A.weight", "lora_B.weight"
_BIAS, _MAGNITUDE = "lora_B.bias", "lora_magnitude_vector"
_MERGE_FIRST = "Merge it into the stock model with `merge_and_unload()`, and load what that saves."

# Options that leave an adapted layer at `W x + scaling * B A x`, or that are carried over below.
_UNDERSTOOD = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("task_type", "runtime_config", "init_lora_weights", "eva_config", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "bias", "fan_in_fan_out", "lora_dropout"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "lora_bias"),
}
_LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "orthogonal", "eva")


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Any
    tensors: dict[str, Tensor]  # by path in the base model


def read_adapter(source: StrPath, *, token: str | bool | None = None) -> Adapter:
    """The adapter in a folder or a Hub repo."""
    if util.find_spec("peft") is None:
        raise UsageError("An adapter needs PEFT.", "Install it: pip install peft")
    import peft

    name = str(source).strip()
    folder = Path(name).expanduser()
    if folder.exists() or not isinstance(source, str) or name.startswith((".", "/", "~")):
        name = str(folder)
        if not (folder / "adapter_config.json").is_file():
            raise UsageError(
                f"There is no adapter_config.json in {name}.", "Name the folder that PEFT saved."
            )
    try:
        config = peft.PeftConfig.from_pretrained(name, token=token)
        tensors = peft.load_peft_weights(name, device="cpu", token=token)
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't read the adapter {name} ({one_line(error)}).") from error
    return Adapter(name, config, {key.removeprefix(_PREFIX): t for key, t in tensors.items()})


def apply_adapter(model: nn.Module, stock: nn.Module, adapter: Adapter, **options: Any) -> Any:
    """`model` as a `PeftModel` with every tensor of `adapter`. `stock` needs no weights."""
    import peft

    adapter = _for_moved_layers(adapter, model, stock)
    _refuse_packed_layers(adapter, model)
    config = copy.deepcopy(adapter.config)
    config.base_model_name_or_path = None  # PEFT fills this in, and warns if it was different
    prefix = "" if config.is_prompt_learning else _PREFIX
    with tempfile.TemporaryDirectory() as folder:
        tensors = {prefix + key: tensor.contiguous() for key, tensor in adapter.tensors.items()}
        save_file(tensors, Path(folder, "adapter_model.safetensors"))
        try:
            adapted = peft.get_peft_model(model, config)
            result = adapted.load_adapter(folder, "default", **options)
        except (RuntimeError, ValueError, KeyError) as error:
            raise _misfit(adapter, one_line(error)) from error
    for keys, fate in (
        (result.unexpected_keys, "has no place"),
        (result.missing_keys, "is absent"),
    ):
        if keys:
            raise _misfit(adapter, f"{min(keys).removeprefix(_PREFIX)} {fate}")
    return adapted


def _refuse_packed_layers(adapter: Adapter, model: nn.Module) -> None:
    """PEFT would attach the adapter, and fail on its shape in the first forward pass."""
    for name, weight in model.named_parameters():
        placements = getattr(weight, "placements", [None])
        if hasattr(placements[-1], "split_factor") and f"{_layer(name)}.{_UP}" in adapter.tensors:
            raise Refused(
                f"PEFT can't adapt {_layer(name)}, which tensor parallelism shards in pairs.",
                "Write the package with --keep-projections, or merge the adapter first.",
            )


def _misfit(adapter: Adapter, reason: str) -> Refused:
    return Refused(
        f"The adapter {adapter.name} doesn't fit this model ({reason}).",
        "Load it with the model that it was trained on, and with the same kernels or none.",
    )


def _for_moved_layers(adapter: Adapter, model: nn.Module, stock: nn.Module) -> Adapter:
    """An adapter that computes on `model` what this one does on `stock`."""
    moves = moved_weights(model, stock)
    old_layers = {_layer(key) for keys in moves.values() for key in keys}
    layers = old_layers | {path for path, _ in model.named_modules()}
    moved = {key for key in adapter.tensors if _owner(key, layers) in old_layers}
    if not moved:
        return adapter
    _require_plain_lora(adapter, model)

    tensors = dict(adapter.tensors)
    adapted = {key.partition(".lora_")[0] for key in tensors if ".lora_" in key}
    sizes = {path: _rank_and_alpha(adapter.config, path) for path in adapted}
    for name, keys in moves.items():
        parts = [_layer(key) for key in keys]
        present = [part for part in parts if f"{part}.{_DOWN}" in tensors]
        if name.endswith(".weight") and present:
            scalings = {part: _scaling(adapter.config, *sizes.pop(part)) for part in present}
            merged = _merged(adapter, tensors, {p: stock.get_submodule(p) for p in parts}, scalings)
            tensors |= {f"{_layer(name)}.{kind}": tensor for kind, tensor in merged.items()}
            rank = len(merged[_DOWN])
            sizes[_layer(name)] = rank, scalings[present[0]] / _scaling(adapter.config, rank, 1)
    if left := moved & tensors.keys():
        raise _cant_move(adapter, f"it replaces {min(left)}")

    config = copy.deepcopy(adapter.config)
    config.target_modules = set(sizes)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = {re.escape(p): r for p, (r, _) in sizes.items() if r != config.r}
    config.alpha_pattern = {
        re.escape(p): a for p, (_, a) in sizes.items() if a != config.lora_alpha
    }
    return Adapter(adapter.name, config, tensors)


def _owner(key: str, layers: set[str]) -> str:
    """The innermost of `layers` that `key` lies under."""
    while key and key not in layers:
        key = _layer(key)
    return key


def _merged(
    adapter: Adapter, tensors: dict[str, Tensor], parts: dict[str, Any], scalings: dict[str, float]
) -> dict[str, Tensor]:
    """One LoRA for the merged `parts`: their A matrices stacked, and their Bs block-diagonal."""
    config, common = adapter.config, next(iter(scalings.values()))
    found: dict[str, list[Tensor]] = {_DOWN: [], _UP: [], _BIAS: [], _MAGNITUDE: []}
    for path, layer in parts.items():
        if path in scalings:
            factor = scalings[path] / common
            for kind, scale in ((_DOWN, 1), (_UP, factor), (_BIAS, factor), (_MAGNITUDE, 1)):
                if f"{path}.{kind}" in tensors:
                    found[kind].append(tensors.pop(f"{path}.{kind}").float() * scale)
        elif config.use_dora:
            raise _cant_move(adapter, f"DoRA leaves out {path}, which is now part of a layer")
        else:
            found[_UP].append(torch.zeros(layer.out_features, 0))
            found[_BIAS] += [torch.zeros(layer.out_features)] * config.lora_bias
    return {
        kind: torch.block_diag(*blocks) if kind == _UP else torch.cat(blocks)
        for kind, blocks in found.items()
        if blocks
    }


def _require_plain_lora(adapter: Adapter, model: nn.Module) -> None:
    import peft

    config, default = adapter.config, peft.LoraConfig()
    if type(config) is not peft.LoraConfig:
        raise _cant_move(adapter, f"it is {config.peft_type.value} and not LoRA")
    if config.init_lora_weights not in _LEAVE_THE_BASE_ALONE:
        raise _cant_move(adapter, f"{config.init_lora_weights} changes the base weights")
    for name in (field.name for field in dataclasses.fields(config)):
        if name not in _UNDERSTOOD and getattr(config, name) != getattr(default, name):
            raise _cant_move(adapter, f"it sets {name}")
    if not only_stacks_rows(model):
        raise _cant_move(adapter, "their conversion rules do more than stack rows")


def _cant_move(adapter: Adapter, reason: str) -> Refused:
    return Refused(
        f"These kernels move layers that {adapter.name} adapts, and it can't follow: {reason}.",
        _MERGE_FIRST,
    )


def _rank_and_alpha(config: Any, path: str) -> tuple[int, float]:
    def of(patterns: dict[str, Any], default: Any) -> Any:
        found = (value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", path))
        return next(found, default)

    return of(config.rank_pattern, config.r), of(config.alpha_pattern, config.lora_alpha)


def _scaling(config: Any, rank: int, alpha: float) -> float:
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
