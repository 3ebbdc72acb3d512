"""What a model is run on: token ids, an image and a clip of sound, whichever it takes."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .fields import main_part, parts
from .media import SMALL, Extent, Medium, guesses
from .quiet import own_randomness, quietly
from .vocabulary import ordinary_tokens

Inputs = dict[str, Tensor]

MOST_PLACES = 4096
_FIRST_PLACES = 2  # placeholder tokens to try first; some models would expand a single one
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")  # 1 at an image's placeholder tokens


class Unfit(Exception):
    """A model that can be built, but can't serve as the twin."""


@dataclass(frozen=True)
class Feed:
    texts: tuple[str, ...] = ()  # the arguments that take token ids
    tokens: tuple[int, ...] = ()
    media: tuple[Medium, ...] = ()
    needs_media: bool = False
    token_types: tuple[str, ...] = ()
    examples: Mapping[str, Tensor] | None = None  # the user's inputs, which replace the rest

    def inputs(self, batch: int, tokens: int, seed: int, media: bool = True) -> Inputs:
        if self.examples is not None:
            return {name: tensor.clone() for name, tensor in self.examples.items()}
        generator, choices = torch.Generator().manual_seed(seed), torch.tensor(self.tokens)
        texts = {
            name: choices[torch.randint(len(choices), (batch, tokens), generator=generator)]
            for name in self.texts
        }
        inputs: Inputs = {}
        for medium in self.media if media or self.needs_media else ():
            inputs |= medium.draw(batch, generator)
            if medium.token is not None:
                # Before the last token, so that the text may be padded on the left and continued.
                ids, places = texts["input_ids"], torch.full((batch, medium.places), medium.token)
                texts["input_ids"] = torch.cat([ids[:, :-1], places, ids[:, -1:]], dim=1)
        image = next((m for m in self.media if m.kind == "image" and m.argument in inputs), None)
        if image and image.token is not None:
            inputs |= dict.fromkeys(self.token_types, (texts["input_ids"] == image.token).long())
        return inputs | texts  # token ids go last: labels are made from the last input


def arguments_of(model_class: type[PreTrainedModel]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model_class.forward).parameters


def text_feed(model: PreTrainedModel) -> Feed:
    """The token ids that `model` takes, if any. Nothing is run."""
    arguments, config = arguments_of(type(model)), model.config
    decodes = config.is_encoder_decoder or "input_ids" not in arguments
    texts = [
        name
        for name, argument in arguments.items()
        if name == "input_ids"
        or (name == "decoder_input_ids" and decodes)
        or (name.endswith("input_ids") and argument.default is argument.empty)
    ]
    values = config.to_dict()
    tokens = ordinary_tokens(values, dict(parts(values))[main_part(config)].get("vocab_size"))
    return Feed(tuple(texts), tuple(tokens))


def find_feed(model: PreTrainedModel, extent: Extent = SMALL) -> Feed:
    """Every kind of input that `model` runs on. If there is none, raises the model's error."""
    feed, failure = text_feed(model), None
    try:
        output_on(model, feed.inputs(2, 7, 0))
    except RuntimeError:  # a size mismatch in torch, which more inputs wouldn't fix
        raise
    except Exception as error:  # a model's code can raise anything for a missing input
        failure = error

    def has_effect(trial: Feed) -> bool:
        inputs, name = trial.inputs(2, 7, 0), trial.media[-1].argument
        changed = inputs | {name: inputs[name].flip(-1)}
        return not output_on(model, inputs).equal(output_on(model, changed))

    feed = with_media(model, replace(feed, needs_media=failure is not None), extent, has_effect)
    if failure and not feed.media:
        raise failure
    return feed


def with_media(
    model: PreTrainedModel, feed: Feed, extent: Extent, works: Callable[[Feed], bool]
) -> Feed:
    """`feed`, with the first layout of each kind of medium that `works`, and doesn't raise."""
    arguments = arguments_of(type(model))
    feed = replace(feed, token_types=next(((n,) for n in _TOKEN_TYPES if n in arguments), ()))
    for layouts in guesses(arguments, model.config.to_dict(), extent):
        trials = (_with_medium(model, feed, medium, works) for medium in layouts)
        feed = next(filter(None, trials), feed)
    return feed


def placed(inputs: Inputs, model: PreTrainedModel) -> Inputs:
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def output_on(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    with quietly(), own_randomness(0), torch.no_grad():
        output = main_output(model(**placed(inputs, model)))
    if not output.isfinite().all():
        raise Unfit("its output isn't finite")
    return output


def main_output(outputs: Any) -> Tensor:
    """A model's logits, or else its last hidden state, or else its first result that is no loss."""
    if isinstance(outputs, Mapping):
        named = [outputs.get("logits"), outputs.get("last_hidden_state")]
        outputs = [*named, *(value for name, value in outputs.items() if "loss" not in name)]
    candidates = [outputs] if isinstance(outputs, Tensor) else outputs
    tensors = [out for out in candidates if isinstance(out, Tensor) and out.ndim]
    return next((out for out in tensors if out.is_floating_point()), tensors[0])


def _with_medium(
    model: PreTrainedModel, feed: Feed, medium: Medium, works: Callable[[Feed], bool]
) -> Feed | None:
    names = (f"{medium.kind}_token_{ending}" for ending in ("id", "index"))
    ids = (getattr(model.config, name, None) for name in names)
    token = next((t for t in ids if type(t) is int and t >= 0 and "input_ids" in feed.texts), None)
    counts = [0 if token is None else _FIRST_PLACES]
    for places in counts:
        trial = replace(feed, media=(*feed.media, replace(medium, token=token, places=places)))
        try:
            if works(trial):
                return trial
        except Exception as error:  # a model's code can raise anything on the wrong layout
            if places == _FIRST_PLACES:
                counts += _places_suggested(str(error))
    return None


def _places_suggested(message: str) -> list[int]:
    """Placeholder counts to try, from the number of features in the model's error message."""
    if not re.search("token|place", message):
        return []
    numbers = [int(number) for number in re.findall(r"\d+", message)][-1:]
    # The number may be for the batch of two, or count images. So try usual patch counts too.
    counts = [*(count for number in numbers for count in (number // 2, number)), 4, 16, 1]
    return [n for n in dict.fromkeys(counts) if 0 < n <= MOST_PLACES and n != _FIRST_PLACES]
