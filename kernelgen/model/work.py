"""Counting the work of a forward pass at the model's true size, with no weights and no GPU."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import flop_registry

from ..compat.kernels import kernel_functions
from ..compat.torch import intercepting, moves_data
from ..core.errors import Refused, one_line
from .feed import Feed, text_feed, with_media
from .media import TYPICAL
from .nested import map_tensors, tensors_in
from .quiet import own_randomness, quietly
from .skeleton import true_size_model
from .source import ModelSource

TOKENS = 1024
FEW_TOKENS = 64  # for a model that loops over them, which takes a minute to count
SDPA = "scaled_dot_product_attention"
_MOST_REAL = 4 * TOKENS**2  # numbers in a tensor that has values: enough for a mask
_MOST_LAUNCHES = 3 * TOKENS  # a module with more is taken to loop over tokens
_LOOKUPS = ("embedding", "index", "index_select", "gather")  # they read only what they return

# A module's path, and the function that it is calling, if that is one that kernels can replace.
Place = tuple[str, str | None]


@dataclass(frozen=True)
class Work:
    bytes: int = 0  # read and written
    arithmetic: int = 0
    launches: int = 0

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.bytes + other.bytes,
            self.arithmetic + other.arithmetic,
            self.launches + other.launches,
        )


class _LoopsOverTokens(BaseException):
    pass


def count_work(source: ModelSource) -> dict[Place, Work]:
    """What each module does itself, its children aside, in one bfloat16 forward pass."""
    try:
        return _count(source, TOKENS, _Counter(_MOST_LAUNCHES))
    except _LoopsOverTokens:
        return _count(source, FEW_TOKENS, _Counter(math.inf))


def _count(source: ModelSource, tokens: int, counter: "_Counter") -> dict[Place, Work]:
    model = true_size_model(source).bfloat16().eval()
    longest = getattr(source.config.get_text_config(), "max_position_embeddings", None) or 0
    # Some models keep their first positions for padding.
    tokens = longest - 2 if 2 < longest < tokens else tokens
    counted: dict[Place, Work] = {}

    def count(feed: Feed) -> bool:
        counter.work.clear()
        counter.running.clear()
        inputs = map_tensors(_as_input, feed.inputs(1, tokens, 0))
        with counter, intercepting(counter.run):
            model(**inputs)
        counted.update(counter.work)
        return True

    for path, module in model.named_modules():
        places = [(module, (path, None))]
        places += [(f, (path, f.kernel_layer_name)) for f in kernel_functions(module).values()]
        for layer, place in places:
            layer.register_forward_pre_hook(partial(counter.enter, place))
            layer.register_forward_hook(counter.leave)
    with quietly(), own_randomness(0), torch.no_grad():
        try:
            feed = Feed(examples=source.examples) if source.examples else text_feed(model)
            if source.examples or not with_media(model, feed, TYPICAL, count).media:
                count(feed)
        except Exception as error:  # a model's code can raise anything when it has no values
            raise Refused(
                f"The work of {source.name} can't be counted without its weights "
                f"({one_line(error)})."
            ) from error
    return counted


class _Counter(TorchFunctionMode):
    """Counts each op. Activations are meta tensors; indices and masks have values to branch on."""

    def __init__(self, most_launches: float) -> None:
        super().__init__()
        self.most_launches = most_launches
        self.work: dict[Place, Work] = defaultdict(Work)
        self.running: list[Place] = []

    def enter(self, place: Place, *_: Any) -> None:
        self.running.append(place)

    def leave(self, *_: Any) -> None:
        self.running.pop()

    def __torch_function__(
        self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Count attention as one launch, as on a GPU. On the meta device it would decompose."""
        kwargs = kwargs or {}
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs)
        query, key, value = tensors_in([args, kwargs])[:3]
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        arithmetic = 2 * key.shape[-2] * (query.numel() + output.numel())
        arithmetic //= 2 if kwargs.get("is_causal") else 1
        moved = sum(map(_bytes, tensors_in([args, kwargs, output])))
        self.work[self.running[-1][0], SDPA] += Work(moved, arithmetic, 1)
        return output

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in([args, kwargs])
        result = _run_without_values(op, args, kwargs, inputs)
        outputs = tensors_in(result)
        moved_only = op.__name__.startswith("_to_copy") and outputs[0].dtype == inputs[0].dtype
        if outputs and moves_data(op) and not moved_only:
            read, written = [*map(_bytes, inputs)], sum(map(_bytes, outputs))
            if op.overloadpacket.__name__ in _LOOKUPS:
                read[0] = written
            arithmetic = _arithmetic(op, args, kwargs, result)
            self.work[self.running[-1]] += Work(sum(read) + written, arithmetic, 1)
            if self.work[self.running[-1]].launches > self.most_launches:
                raise _LoopsOverTokens
        return result


def _run_without_values(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Tensor]
) -> Any:
    if not any(tensor.is_meta for tensor in inputs):
        if op is torch.ops.aten.histc.default:  # only a GPU has it for integers
            return op(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        stays_real = "device" in kwargs and op(*args, **kwargs).numel() <= _MOST_REAL
        return op(*args, **kwargs | ({"device": torch.device("cpu")} if stays_real else {}))
    if torch.Tag.data_dependent_output in op.tags:  # `item()`, as in a test for overflow
        return 0
    args, kwargs = map_tensors(partial(Tensor.to, device="meta"), (args, kwargs))
    result = op(*args, **kwargs)
    if op is torch.ops.aten.topk.default and result[0].ndim == 2:  # spread tokens over experts
        chosen = torch.arange(result[0].numel()).view(result[0].shape)
        return result[0], chosen % args[0].shape[-1]
    return result


def _as_input(tensor: Tensor) -> Tensor:
    return tensor.to("meta", torch.bfloat16) if tensor.is_floating_point() else tensor


def _arithmetic(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    if formula := flop_registry.get(op.overloadpacket):
        return int(formula(*args, **kwargs, out_val=result))
    if "grouped_mm" in op.__name__:
        return 2 * args[0].numel() * result.shape[-1]
    return tensors_in(result)[0].numel()


def _bytes(tensor: Tensor) -> int:
    """A broadcast axis is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()
