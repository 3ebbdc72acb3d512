"""A model with random weights made on the device: stock, with the package, and with Liger."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.errors import KernelgenError, Refused, one_line
from ..loading.package import Package
from ..loading.patching import load_with_kernels, load_without_kernels
from ..model import ModelSource
from ..model.depth import find_stacks, keep_layers
from ..model.feed import Feed, find_feed, placed, text_feed
from ..model.fields import Values, parts
from ..model.media import TYPICAL
from ..model.quiet import on_meta, quietly
from ..model.vocabulary import shrink_vocabulary
from ..model.width import STRATEGIES, Asked, narrow
from .liger import Liger, apply_liger

DTYPE = torch.bfloat16

_feeds: WeakKeyDictionary[PreTrainedModel, Feed] = WeakKeyDictionary()


@dataclass(frozen=True)
class Contenders:
    """The models to time. They share every weight that a Layout doesn't rearrange."""

    stock: PreTrainedModel
    kernel: PreTrainedModel
    liger: Liger | None


def load_contenders(
    source: ModelSource, package: Package, device: torch.device, *, with_liger: bool
) -> Contenders:
    weights = random_weights(source, device)
    stock = load_stock(source, weights, device)
    kernel = load_kernel(source, package, weights, device)
    liger = apply_liger(load_stock(source, weights, device)) if with_liger else None
    return Contenders(stock, kernel, liger)


def load_kernel(
    source: ModelSource, package: Package, weights: dict[str, Tensor], device: torch.device
) -> PreTrainedModel:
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
    return _fed(kernel, source)


def load_stock(
    source: ModelSource, weights: dict[str, Tensor], device: torch.device
) -> PreTrainedModel:
    with quietly():
        options = _options(source, weights, device)
        return _fed(load_without_kernels(source.model_class, None, **options), source)


def _fed(model: PreTrainedModel, source: ModelSource) -> PreTrainedModel:
    if source.examples:
        _feeds[model] = Feed(examples=source.examples)
    return model


def has_examples(model: PreTrainedModel) -> bool:
    """Whether `model_inputs` gives the user's examples, whatever sizes are asked for."""
    return model in _feeds and _feeds[model].examples is not None


def random_weights(source: ModelSource, device: torch.device) -> dict[str, Tensor]:
    """Weights that keep a deep model's activations in range. Norm weights are random too."""
    generator = torch.Generator(device).manual_seed(0)
    weights = {}
    skeleton = on_meta(source.model_class, source.config)
    mixers = tuple(f"{path}." for path, module in skeleton.named_modules() if _is_mixer(module))
    for name, parameter in skeleton.named_parameters():
        weight = torch.empty(parameter.shape, dtype=DTYPE, device=device)
        if name.endswith("bias"):
            weight.normal_(std=0.1, generator=generator)
        elif weight.ndim <= 1:
            weight.uniform_(0.7, 1.3, generator=generator)
            weight -= _adds_one(skeleton.get_submodule(name.rpartition(".")[0]))
        else:
            # Small mixer weights: otherwise stock Qwen3.5's bfloat16 logits are 10% off float32's.
            gain = 0.15 if name.startswith(mixers) else 0.5
            weight.normal_(std=gain * max(weight.shape[-1], 1) ** -0.5, generator=generator)
        weights[name] = weight
    return weights


def _is_mixer(module: nn.Module) -> bool:
    """A hybrid model's recurrent block, known by its short depthwise convolution."""
    return any(
        isinstance(child, nn.Conv1d) and child.groups == child.in_channels > 1
        for child in module.children()
    )


def _adds_one(module: nn.Module) -> int:
    """1 if a norm scales by `1 + weight`. Scales near two would make Gemma's attention chaotic."""
    if list(module.children()):
        return 0
    zeros = {name: torch.zeros(weight.shape) for name, weight in module.named_parameters()}
    x = torch.arange(float(next(iter(zeros.values())).numel())).view(1, 1, -1)
    try:
        y = torch.func.functional_call(module, zeros, x)
        return int(bool(torch.isclose(y.square().mean(), torch.ones(()), rtol=0.01)))
    except Exception:  # any module can have a vector, and reject this input in any way
        return 0


def model_inputs(
    model: PreTrainedModel, batch: int, tokens: int, media: bool = False
) -> dict[str, Tensor]:
    """Random inputs. A text model gets an image or audio too only if `media` is true."""
    if model not in _feeds and (media or model.main_input_name != "input_ids"):
        _feeds[model] = find_feed(model, TYPICAL)
    feed = _feeds.get(model) or text_feed(model)
    return placed(feed.inputs(batch, tokens, 0, media), model)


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
