"""A twin: the user's architecture, shrunk, with every parameter random."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, product
from typing import Any, get_args

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from ..core.errors import Refused, one_line
from .depth import Stack, find_stacks, keep_layers
from .feed import Feed, Inputs, Unfit, find_feed, output_on
from .fields import Values, Where, main_part, parts
from .media import shrink_media
from .quiet import on_meta, own_randomness, quietly
from .skeleton import true_size_model
from .source import ModelSource
from .vocabulary import shrink_vocabulary
from .weights import randomise
from .width import STRATEGIES, TOWERS, Asked, Dimension, Strategy, Towers, hidden_field, narrow

MOST_NUMBERS = 60_000_000
MOST_NUMBERS_AT_ASKED_WIDTH = 400_000_000
# Sizes to leave unshrunk, tried in order, when no twin runs otherwise or example inputs need them.
_KEPT: tuple[tuple[Dimension, ...], ...] = ((), ("inner sizes",), ("vocabulary",))
_KEPT_FOR_EXAMPLES: tuple[tuple[Dimension, ...], ...] = (
    ("vocabulary",),
    ("vocabulary", "inner sizes"),
    ("vocabulary", "inner sizes", "hidden size"),
    get_args(Dimension),
)

Depth = Sequence[tuple[Stack, tuple[int, ...]]]  # the layers that are kept of each stack


@dataclass(frozen=True)
class Twin:
    model: PreTrainedModel  # fp32, on the CPU, in eval mode
    depth: Depth = ()
    towers: Towers = TOWERS[0]
    examples: Inputs | None = None
    kept: frozenset[Dimension] = frozenset()  # the dimensions that aren't shrunk

    @property
    def config(self) -> PreTrainedConfig:
        return self.model.config

    @cached_property
    def feed(self) -> Feed:
        return Feed(examples=self.examples) if self.examples else find_feed(self.model)

    @cached_property
    def idle(self) -> tuple[str, ...]:
        """The paths of the inner models, such as towers, that these inputs never reach."""
        inner = [p for p, m in self.model.named_modules() if isinstance(m, PreTrainedModel) and p]
        if not self.config.sub_configs or not inner:
            return ()
        ran: set[str] = set()
        with ExitStack() as hooks:
            for path, module in self.model.named_modules():
                note = partial(lambda path, *_: ran.add(f"{path}."), path)
                hooks.enter_context(module.register_forward_pre_hook(note))
            run(self)
        idle = [path for path in inner if not any(r.startswith(f"{path}.") for r in ran)]
        return tuple(p for p in idle if not any(p.startswith(f"{outer}.") for outer in idle))

    def inputs(self, batch: int = 2, tokens: int = 7, seed: int = 0, media: bool = True) -> Inputs:
        """Keyword arguments for the model. An image or a clip adds placeholders to `tokens`.

        Without `media`, they are text alone if the model runs on that.
        """
        return self.feed.inputs(batch, tokens, seed, media)


def run(twin: Twin, media: bool = True) -> Any:
    inputs = twin.inputs(media=media)
    with quietly(), own_randomness(0), torch.no_grad():
        return twin.model(**inputs)


def build_twin(
    source: ModelSource,
    *,
    seed: int = 0,
    hidden_size: int | None = None,
    intermediate_size: int | None = None,
) -> Twin:
    """The smallest twin of `source` that runs, at the widths asked for, if any."""
    values, main = _plain_values(source), main_part(source.config)
    asked = Asked(hidden_size, intermediate_size)
    if any(width is not None and width < 1 for width in (hidden_size, intermediate_size)):
        raise Refused("A width must be at least 1.")
    if hidden_size and not hidden_field(dict(parts(values))[main]):
        raise Refused(f"The config of {source.name} has no hidden size to set.")
    stacks = find_stacks(true_size_model(source), source.config, values, main)

    failures: list[Exception] = []
    stubborn: set[str] = set()  # failures that were the same for every way to shrink the towers
    strategies = list(STRATEGIES)
    for kept, depth in product(_KEPT_FOR_EXAMPLES if source.examples else _KEPT, _depths(stacks)):
        true = replace(asked, true=frozenset(kept))
        ways = [
            replace(t, true=true.true) for t in TOWERS if not (t.small_media and source.examples)
        ]
        first_to_fail: dict[str, Strategy] = {}
        shallow = _shallow(values, depth, true)
        for strategy, shapes in _narrowed(shallow, main, true, ways, strategies):
            found, earlier = [], len(failures)
            for towers, small in shapes:
                try:
                    model = _instantiate(source, _fitting_config(source, small, depth, asked), seed)
                    found.append(_fed(Twin(model, depth, towers, source.examples, true.true)))
                except Exception as error:  # a model's code can raise anything at an unusual size
                    failures.append(error.with_traceback(None))  # its frames hold a whole model
                    if isinstance(error, RuntimeError | _OtherLayers) or _kind(error) in stubborn:
                        break  # other towers wouldn't help
                if found and not found[-1].idle:
                    break
            if found:
                return min(found, key=lambda twin: len(twin.idle))
            if isinstance(failures[-1], _OtherLayers):
                break  # other widths would give the same layers
            if len(kinds := set(map(_kind, failures[earlier:]))) == 1 < len(shapes):
                stubborn |= kinds
            first_to_fail.setdefault(_kind(failures[-1]), strategy)
        else:  # larger twins are slow to build, so they get one strategy for each kind of failure
            strategies = list(first_to_fail.values())
    [(reason, _)] = Counter(map(_reason, failures)).most_common(1)
    raise Refused(
        f"Can't make a small {source.model_class.__name__} that runs"
        f"{' on the example inputs' if source.examples else ''}, so there is nothing to "
        f"check a kernel for {source.name} against ({reason}).",
        "Check that the model itself takes them."
        if source.examples
        else "Give example inputs with --inputs, or name another model with --model.",
    ) from ExceptionGroup("every attempt", failures)


def twin_with_true_sizes(
    source: ModelSource,
    like: Twin,
    asked: Asked,
    *,
    most_numbers: int,
    wanted: Callable[[PreTrainedModel], bool],
    seed: int = 0,
) -> Twin | None:
    """A twin with the layers of `like`, in which the dimensions `asked.true` aren't shrunk.

    None if the model has no such sizes to shrink, or if `wanted` says no to the twin's outline on
    the meta device. Raises `Refused` if there is no such twin that runs.
    """
    values, main = _plain_values(source), main_part(source.config)
    asked, least = replace(asked, true=asked.true | like.kept), Asked(true=like.kept)
    _, [(_, usual)] = next(
        _narrowed(_shallow(values, like.depth, least), main, least, [like.towers])
    )
    values = _shallow(values, like.depth, asked)
    # If the towers run, keep those dimensions unshrunk in them too.
    towers = [like.towers if like.idle else replace(like.towers, true=asked.true)]
    reasons: list[str] = []
    for _, [(_, narrowed)] in _narrowed(values, main, asked, towers):
        if narrowed == usual and not reasons:
            return None
        has_head, head = (dict(parts(v))[main].get("head_dim") for v in (values, narrowed))
        try:
            config = _config(source, narrowed)
            outline = on_meta(source.model_class, config)
            if asked.true & {"head size", "head count"} and head and not has_head:
                _require_head_size(outline, head)
            if not wanted(outline):
                return None
            _limit_size(outline, most_numbers)
            twin = _fed(replace(like, model=_instantiate(source, config, seed)))
            if len(twin.idle) > len(like.idle):
                raise Unfit(f"its {twin.idle[0]} doesn't run at that size")
            return twin
        except Exception as error:  # as in `build_twin`
            reasons.append(_reason(error))
    raise Refused(reasons[-1])  # the last attempt is the closest to the true shape


class _OtherLayers(Unfit):
    pass


def _fitting_config(
    source: ModelSource, values: Values, depth: Depth, asked: Asked
) -> PreTrainedConfig:
    config = _config(source, values)
    outline = on_meta(source.model_class, config)
    if not all(stack.shown_by(outline, layers) for stack, layers in depth):
        raise _OtherLayers("its layers aren't of the true model's kinds")
    _limit_size(outline, MOST_NUMBERS if asked == Asked() else MOST_NUMBERS_AT_ASKED_WIDTH)
    if asked.intermediate:
        _require_mlp_width(outline, asked.intermediate)
    return config


def _plain_values(source: ModelSource) -> Values:
    values = source.config.to_dict()
    for _, part in parts(values):
        part.pop("quantization_config", None)
        part.pop("use_mtp", None)  # `generate` would look for a checkpoint's draft layers
        part["dtype"] = "float32"
        if kinds := part.get("layers_block_type"):  # Nemotron-H has no field that counts them
            part.setdefault("num_hidden_layers", len(kinds))
    return values


def _shallow(values: Values, depth: Depth, asked: Asked) -> Values:
    shallow = copy.deepcopy(values)
    if "vocabulary" not in asked.true:
        shrink_vocabulary(shallow)
    for stack, layers in depth:
        keep_layers(dict(parts(shallow))[stack.where], stack.field, layers)
    return shallow


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unfit) else one_line(error.__cause__ or error)


def _kind(error: Exception) -> str:
    return re.sub(r"[\d,]+", "", _reason(error))


def _depths(stacks: Sequence[Stack]) -> list[Depth]:
    choices = dict.fromkeys(zip(*(stack.choices() for stack in stacks), strict=True)) or {(): None}
    return [list(zip(stacks, choice, strict=True)) for choice in choices]


def _narrowed(
    values: Values,
    main: Where,
    asked: Asked,
    ways: Sequence[Towers],
    strategies: Sequence[Strategy] = STRATEGIES,
) -> Iterator[tuple[Strategy, list[tuple[Towers, Values]]]]:
    """For each way to narrow the main part, the configs that differ in their towers."""
    tried: list[Values] = []
    for strategy, experts in product(strategies, (False, True)):
        shapes = []
        for towers in ways:
            small = copy.deepcopy(values)
            if towers.small_media:
                shrink_media(small)
            narrow(small, main, strategy, replace(asked, of_experts_too=experts), towers)
            if small not in tried:
                tried.append(small)
                shapes.append((towers, copy.deepcopy(small)))
        if shapes:
            yield strategy, shapes


def _config(source: ModelSource, values: Values) -> PreTrainedConfig:
    del values["model_type"]
    with quietly():
        return type(source.config)(**values, experts_implementation="eager")


def _limit_size(outline: PreTrainedModel, most_numbers: int) -> None:
    numbers = sum(tensor.numel() for tensor in chain(outline.parameters(), outline.buffers()))
    if numbers > most_numbers:
        largest, _ = max(outline.named_parameters(), key=lambda named: named[1].numel())
        raise Unfit(f"it would still hold {numbers / 1e6:,.0f} million numbers, most in {largest}")


def _require_mlp_width(outline: PreTrainedModel, width: int) -> None:
    in_layers = [p for path, p in outline.named_parameters() if re.search(r"\.\d+\.", path)]
    if not any(width in parameter.shape for parameter in in_layers):
        raise Unfit(f"its config can't make an MLP {width} wide")


def _require_head_size(outline: PreTrainedModel, size: int) -> None:
    """Not every model reads a `head_dim` that was added to its config."""
    settings = (item for module in outline.modules() for item in vars(module).items())
    if not any("head" in name and type(value) is int and value == size for name, value in settings):
        raise Unfit("its head size follows from its hidden size")


def _instantiate(source: ModelSource, config: PreTrainedConfig, seed: int) -> PreTrainedModel:
    with quietly(), own_randomness(seed), torch.device("cpu"):
        model = source.model_class(config).float().eval()
        randomise(model, seed)
    return model


def _fed(twin: Twin) -> Twin:
    """`twin`, once it is seen to run. Finding its inputs runs it."""
    if twin.feed.examples:
        output_on(twin.model, twin.inputs())
    return twin
