"""Letting a stock mixture of experts settle near-ties the way that the kernel did.

Where two experts score the same to within rounding, either is right, but their outputs are far
apart. Left alone, a stock run that picks the other would fail a right kernel, and an exact run that
does would widen the bound until nothing could fail. A choice that is no near-tie isn't followed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..model.nested import tensors_in
from ..templates.package._support.moe import is_experts

# How far below the last of the top k a chosen score may be, as a share of the row's largest. A
# softmax multiplies the rounding of its logits by their size, so this is more than a few ulps.
NEAR_ULPS, NEAREST = 16, 1e-4


def experts_in(module: nn.Module) -> dict[str, nn.Module]:
    return {path: child for path, child in module.named_modules() if is_experts(child)}


@contextmanager
def noting_choices(module: nn.Module, most: int | None = None) -> Iterator[list[Tensor]]:
    """The index that each call of `module`'s experts gets. The block is cut short at `most`."""
    choices: list[Tensor] = []

    def note(_: nn.Module, *arguments: Any) -> None:
        choices.append(next(t for t in tensors_in(arguments) if not t.is_floating_point()).clone())
        if len(choices) == most:
            raise _Enough

    with ExitStack() as hooks, suppress(_Enough):
        for child in experts_in(module).values():
            hooks.enter_context(child.register_forward_pre_hook(note, with_kwargs=True))
        yield choices


def choices_of(layer: nn.Module, run: Callable[[], object]) -> list[Tensor]:
    """The choices of a layer's routers, if it has any. `run` is cut short once they are known."""
    if not (experts := experts_in(layer)):
        return []
    # The stock layer may refuse this input too. If it doesn't, the run that is judged raises again.
    with noting_choices(layer, len(experts)) as choices, suppress(Exception):
        run()
    return choices


class _Enough(Exception):
    pass


@contextmanager
def following(stock: nn.Module, choices: Sequence[Tensor], dtype: torch.dtype) -> Iterator[None]:
    """In the block, `stock`'s routers take `choices` wherever those are near-ties in `dtype`."""
    with ExitStack() as stack:
        if choices:
            mode = _Following(list(choices), max(NEAR_ULPS * torch.finfo(dtype).eps, NEAREST))
            for child in experts_in(stock).values():
                stack.enter_context(child.register_forward_pre_hook(mode.move_on))
            stack.enter_context(mode)
        yield


class _Following(TorchFunctionMode):
    def __init__(self, waiting: list[Tensor], margin: float) -> None:
        super().__init__()
        self.waiting, self.margin = waiting, margin

    def move_on(self, *hook_arguments: Any) -> None:
        del self.waiting[:1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and self.waiting and args:
            return self._settled(args[0], result, self.waiting[0]) or result
        return result

    def _settled(self, scores: Tensor, top: Any, choice: Tensor) -> Any:
        """None for some other top-k than the router's, such as one over groups."""
        if top.indices.shape[:-1] != scores.shape[:-1] or top.indices.shape[-1] != choice.shape[-1]:
            return None
        if top.indices.numel() != choice.numel() or not choice.numel():
            return None
        choice, held = choice.view_as(top.indices).long(), scores.detach().double()
        if choice.min() < 0 or choice.max() >= scores.shape[-1]:
            return None
        chosen, order = held.gather(-1, choice).sort(descending=True, stable=True)
        slack = self.margin * held.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True)
        best = top.values.detach().double().sort(descending=True).values
        distinct = choice.sort().values.diff() != 0
        near = (chosen >= best - slack).all(-1, keepdim=True) & distinct.all(-1, keepdim=True)
        index = torch.where(near, choice.gather(-1, order), top.indices)
        return torch.return_types.topk((scores.gather(-1, index), index))
