"""A twin: the user's architecture, shrunk, with every parameter random."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import Refused, one_line
from .depth import Stack, find_stacks, keep_layers
from .fields import Values, Where, parts
from .quiet import own_randomness, quietly
from .skeleton import on_meta, true_size_model
from .source import ModelSource
from .weights import randomise
from .width import SMALL_VOCABULARY, STRATEGIES, narrow, special_tokens

MOST_NUMBERS = 60_000_000
MOST_NUMBERS_AT_ASKED_WIDTH = 400_000_000


@dataclass(frozen=True)
class Twin:
    model: PreTrainedModel  # fp32, on the CPU, in eval mode

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config

    def inputs(self, batch: int = 2, tokens: int = 7, seed: int = 0) -> dict[str, torch.Tensor]:
        """Keyword arguments for the model: text wherever it takes text, else an image."""
        generator = torch.Generator().manual_seed(seed)
        accepted = inspect.signature(self.model.forward).parameters
        if "input_ids" not in accepted and "pixel_values" in accepted:
            size = getattr(self.config, "image_size", 64)
            shape = (size, size) if isinstance(size, int) else size
            channels = getattr(self.config, "num_channels", 3)
            return {"pixel_values": torch.randn(batch, channels, *shape, generator=generator)}
        values = self.config.to_dict()
        vocabulary = dict(parts(values))[_main_part(self.config)].get("vocab_size")
        ordinary = set(range(min(vocabulary or SMALL_VOCABULARY, SMALL_VOCABULARY // 2)))
        choices = torch.tensor(sorted(ordinary - special_tokens(values)))
        names = ["input_ids"]
        if self.config.is_encoder_decoder and "decoder_input_ids" in accepted:
            names.append("decoder_input_ids")
        shape = (batch, tokens)
        return {n: choices[torch.randint(len(choices), shape, generator=generator)] for n in names}


def main_output(outputs: Any) -> torch.Tensor:
    """A model's logits, or else its last hidden state."""
    if isinstance(outputs, Mapping):
        named = [outputs.get("logits"), outputs.get("last_hidden_state")]
        outputs = [*named, *outputs.values()]
    candidates = [outputs] if isinstance(outputs, torch.Tensor) else outputs
    return next(out for out in candidates if isinstance(out, torch.Tensor) and out.ndim)


def run(twin: Twin) -> Any:
    with quietly(), own_randomness(0), torch.no_grad():
        return twin.model(**twin.inputs())


def build_twin(
    source: ModelSource,
    *,
    seed: int = 0,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
) -> Twin:
    """The smallest twin of `source` that runs, at the widths asked for, if any."""
    values = source.config.to_dict()
    for _, part in parts(values):
        part.pop("quantization_config", None)
        part["dtype"] = "float32"
    stacks = find_stacks(true_size_model(source), source.config, values)
    most = MOST_NUMBERS_AT_ASKED_WIDTH if hidden_size or intermediate_size else MOST_NUMBERS
    main = _main_part(source.config)

    failures: list[Exception] = []
    for kept in _depths(stacks):
        for strategy in STRATEGIES:
            small = copy.deepcopy(values)
            for stack, layers in zip(stacks, kept, strict=True):
                keep_layers(dict(parts(small))[stack.where], stack.field, layers)
            narrow(small, main, strategy, hidden_size, intermediate_size)
            try:
                config = _config(source, small)
                outline = on_meta(source.model_class, config)
                if not all(s.shown_by(outline, k) for s, k in zip(stacks, kept, strict=True)):
                    raise _Unfit("its layers aren't of the true model's kinds")
                _check_size(outline, most)
                return _bring_to_life(source, config, seed)
            except Exception as error:  # a model's code can fail in any way at a size it dislikes
                failures.append(error)
    reason = failures[-1]
    raise Refused(
        f"Can't make a small {source.model_class.__name__} that runs, so there is nothing to "
        f"check a kernel for {source.name} against "
        f"({reason if isinstance(reason, _Unfit) else one_line(reason.__cause__ or reason)}).",
        "Name another model with --model.",
    ) from ExceptionGroup("every attempt", failures)


class _Unfit(Exception):
    """A shrunk model that can be built, but won't do."""


def _main_part(config: PreTrainedConfig) -> Where:
    text = config.get_text_config()
    return next(((key,) for key in config.sub_configs if getattr(config, key, None) is text), ())


def _depths(stacks: Sequence[Stack]) -> list[list[list[int]]]:
    depths: list[list[list[int]]] = []
    for choice in zip(*(stack.choices() for stack in stacks), strict=True):
        if (kept := [list(layers) for layers in choice]) not in depths:
            depths.append(kept)
    return depths or [[]]


def _config(source: ModelSource, values: Values) -> PreTrainedConfig:
    del values["model_type"]
    with quietly():
        return type(source.config)(**values, experts_implementation="eager")


def _check_size(outline: PreTrainedModel, most: int) -> None:
    numbers = sum(tensor.numel() for tensor in chain(outline.parameters(), outline.buffers()))
    if numbers > most:
        raise _Unfit(f"it would still hold {numbers / 1e6:,.0f} million numbers")


def _bring_to_life(source: ModelSource, config: PreTrainedConfig, seed: int) -> Twin:
    with quietly(), own_randomness(seed), torch.device("cpu"):
        twin = Twin(source.model_class(config).float().eval())
        randomise(twin.model, seed)
    if not main_output(run(twin)).isfinite().all():
        raise _Unfit("its output isn't finite")
    return twin
