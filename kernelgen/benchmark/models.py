"""A model with random weights made on the device: stock, with the package, and with Liger."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import KernelgenError, Refused, one_line
from ..model import ModelSource, Twin
from ..model.depth import find_stacks, keep_layers
from ..model.fields import Values, parts
from ..model.quiet import on_meta, quietly
from ..model.vocabulary import shrink_vocabulary
from ..model.width import STRATEGIES, Asked, narrow
from ..package import Package
from ..patching import isolated, load_with_kernels
from .liger import Liger, apply_liger

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Models:
    """They share every weight that a Layout doesn't rearrange."""

    stock: PreTrainedModel
    kernel: PreTrainedModel
    liger: Liger | None


def load_models(
    source: ModelSource, package: Package, device: torch.device, *, with_liger: bool
) -> Models:
    weights = random_weights(source, device)
    stock = load_stock(source, weights, device)
    with quietly():
        kernel, loading = load_with_kernels(
            source.model_class,
            None,
            package,
            output_loading_info=True,
            **_options(source, weights, device),
        )
    if unloaded := sorted({*loading["missing_keys"]} & {*dict(kernel.named_parameters())}):
        raise KernelgenError(
            f"The package leaves {unloaded[0]} without its weight.", "Run `kernelgen check`."
        )
    liger = apply_liger(load_stock(source, weights, device)) if with_liger else None
    return Models(stock, kernel, liger)


def load_stock(
    source: ModelSource, weights: dict[str, Tensor], device: torch.device
) -> PreTrainedModel:
    with quietly(), isolated():
        options = _options(source, weights, device)
        return source.model_class.from_pretrained(None, use_kernels=False, **options)


def random_weights(source: ModelSource, device: torch.device) -> dict[str, Tensor]:
    """Values that keep a deep model's activations in range, with no gain left at one."""
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    for name, parameter in on_meta(source.model_class, source.config).named_parameters():
        weight = torch.empty(parameter.shape, dtype=DTYPE, device=device)
        if name.endswith("bias"):
            weight.normal_(std=0.1, generator=generator)
        elif weight.ndim <= 1:
            weight.uniform_(0.7, 1.3, generator=generator)
        else:
            weight.normal_(std=0.5 * max(weight.shape[-1], 1) ** -0.5, generator=generator)
        weights[name] = weight
    return weights


def model_inputs(model: PreTrainedModel, batch: int, tokens: int) -> dict[str, Tensor]:
    return {
        name: tensor.to(model.device, DTYPE if tensor.is_floating_point() else None)
        for name, tensor in Twin(model).inputs(batch, tokens).items()
    }


def longest_sequence(model: PreTrainedModel, wanted: int) -> int:
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, positions) if isinstance(positions, int) and positions > 0 else wanted


def full_size(source: ModelSource) -> ModelSource:
    return replace(source, config=_config(source, _values(source)))


def shallow(source: ModelSource, widths: Sequence[int] = ()) -> ModelSource:
    """One layer of each kind, at the true widths or at this hidden and intermediate size."""
    config, values = source.config, _values(source)
    text = config.get_text_config()
    main = next(((key,) for key in config.sub_configs if getattr(config, key, None) is text), ())
    shrink_vocabulary(values)
    for stack in find_stacks(on_meta(source.model_class, config), config, values, main):
        keep_layers(dict(parts(values))[stack.where], stack.field, stack.needed)
    if not widths:
        return replace(source, config=_config(source, values))

    reason = ""
    for strategy in STRATEGIES:
        resized = copy.deepcopy(values)
        narrow(resized, main, strategy, Asked(widths[0], widths[1] if widths[1:] else None))
        try:
            config = _config(source, resized)
            on_meta(source.model_class, config)
        except Exception as error:  # a config can reject a width in any way
            reason = reason or one_line(error)
        else:
            return replace(source, config=config)
    raise Refused(f"{source.name} can't be built {widths[0]} wide ({reason}).")


def _values(source: ModelSource) -> Values:
    values = source.config.to_dict()
    for _, part in parts(values):
        part.pop("quantization_config", None)
    return values


def _config(source: ModelSource, values: Values) -> PreTrainedConfig:
    with quietly():
        return type(source.config)(**{k: v for k, v in values.items() if k != "model_type"})


def _options(
    source: ModelSource, weights: dict[str, Tensor], device: torch.device
) -> dict[str, Any]:
    return {
        "config": source.config,
        "state_dict": dict(weights),
        "dtype": DTYPE,
        "device_map": {"": device},
    }
