"""A twin: the user's architecture, shrunk, with every parameter random."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..errors import Refused, one_line
from .depth import Stack, find_stacks, keep_layers
from .fields import Values, Where, parts
from .quiet import on_meta, own_randomness, quietly
from .skeleton import true_size_model
from .source import ModelSource
from .vocabulary import ordinary_tokens, shrink_vocabulary
from .weights import randomise
from .width import STRATEGIES, Asked, hidden_field, narrow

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
        accepted = _accepted(type(self.model))
        if "input_ids" not in accepted and "pixel_values" in accepted:
            size = getattr(self.config, "image_size", 64)
            shape = (size, size) if isinstance(size, int) else size
            channels = getattr(self.config, "num_channels", 3)
            return {"pixel_values": torch.randn(batch, channels, *shape, generator=generator)}
        values = self.config.to_dict()
        text = dict(parts(values))[_main_part(self.config)]
        choices = torch.tensor(ordinary_tokens(values, text.get("vocab_size")))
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
    if not {"input_ids", "pixel_values"} & _accepted(source.model_class):
        raise Refused(
            f"{source.model_class.__name__} takes neither text nor images, so kernelgen has "
            "nothing to run it on.",
            "Name a text, multimodal or vision model with --model.",
        )
    values = source.config.to_dict()
    for _, part in parts(values):
        part.pop("quantization_config", None)
        part["dtype"] = "float32"
    main = _main_part(source.config)
    asked = Asked(hidden_size, intermediate_size)
    if any(width is not None and width < 1 for width in (hidden_size, intermediate_size)):
        raise Refused("A width must be at least 1.")
    if hidden_size and not hidden_field(dict(parts(values))[main]):
        raise Refused(f"The config of {source.name} has no hidden size to set.")
    shrink_vocabulary(values)
    stacks = find_stacks(true_size_model(source), source.config, values, main)

    failures: list[Exception] = []
    for kept in _depths(stacks):
        shallow = copy.deepcopy(values)
        for stack, layers in kept:
            keep_layers(dict(parts(shallow))[stack.where], stack.field, layers)
        for small in _narrowed(shallow, main, asked):
            try:
                config = _config(source, small)
                outline = on_meta(source.model_class, config)
                if not all(stack.shown_by(outline, layers) for stack, layers in kept):
                    failures.append(_Unfit("its layers aren't of the true model's kinds"))
                    break  # no width will mend that
                _check_sizes(outline, asked)
                return _bring_to_life(source, config, seed)
            except Exception as error:  # a model's code can fail in any way at a size it dislikes
                failures.append(error.with_traceback(None))  # its frames hold a whole model
    [(reason, _)] = Counter(map(_reason, failures)).most_common(1)
    raise Refused(
        f"Can't make a small {source.model_class.__name__} that runs, so there is nothing to "
        f"check a kernel for {source.name} against ({reason}).",
        "Name another model with --model.",
    ) from ExceptionGroup("every attempt", failures)


class _Unfit(Exception):
    """A shrunk model that can be built, but won't do."""


def _accepted(model_class: type[PreTrainedModel]) -> set[str]:
    return set(inspect.signature(model_class.forward).parameters)


def _main_part(config: PreTrainedConfig) -> Where:
    text = config.get_text_config()
    return next(((key,) for key in config.sub_configs if getattr(config, key, None) is text), ())


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, _Unfit) else one_line(error.__cause__ or error)


def _depths(stacks: Sequence[Stack]) -> list[list[tuple[Stack, tuple[int, ...]]]]:
    choices = dict.fromkeys(zip(*(stack.choices() for stack in stacks), strict=True)) or {(): None}
    return [list(zip(stacks, choice, strict=True)) for choice in choices]


def _narrowed(values: Values, main: Where, asked: Asked) -> Iterator[Values]:
    tried: list[Values] = []
    for strategy, experts in product(STRATEGIES, (False, True)):
        small = copy.deepcopy(values)
        narrow(small, main, strategy, replace(asked, of_experts_too=experts))
        if small not in tried:
            tried.append(small)
            yield copy.deepcopy(small)


def _config(source: ModelSource, values: Values) -> PreTrainedConfig:
    del values["model_type"]
    with quietly():
        return type(source.config)(**values, experts_implementation="eager")


def _check_sizes(outline: PreTrainedModel, asked: Asked) -> None:
    numbers = sum(tensor.numel() for tensor in chain(outline.parameters(), outline.buffers()))
    if numbers > (MOST_NUMBERS if asked == Asked() else MOST_NUMBERS_AT_ASKED_WIDTH):
        raise _Unfit(f"it would still hold {numbers / 1e6:,.0f} million numbers")
    if width := asked.intermediate:
        in_layers = [p for path, p in outline.named_parameters() if re.search(r"\.\d+\.", path)]
        if not any(width in parameter.shape for parameter in in_layers):
            raise _Unfit(f"its config can't make an MLP {width} wide")


def _bring_to_life(source: ModelSource, config: PreTrainedConfig, seed: int) -> Twin:
    with quietly(), own_randomness(seed), torch.device("cpu"):
        twin = Twin(source.model_class(config).float().eval())
        randomise(twin.model, seed)
    if not main_output(run(twin)).isfinite().all():
        raise _Unfit("its output isn't finite")
    return twin
