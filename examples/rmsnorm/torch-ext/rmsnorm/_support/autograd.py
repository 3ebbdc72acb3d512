"""Gradients that a backward kernel can't give, taken from the op's reference."""

import functools
from collections.abc import Sequence
from typing import Any, Callable, Optional

import torch
from torch import Tensor, nn

from .runtime import fall_back, is_transforming

Backward = Callable[..., Any]


def backward_or_reference(reference: Callable[..., Any]) -> Callable[[Backward], Backward]:
    """Decorates an autograd Function's `backward`, which then runs only for a plain gradient.

    For a second derivative or a batch of gradients, autograd differentiates
    `reference(*ctx.saved_tensors, *ctx.settings)` instead. So `forward` must save its tensor inputs
    first and in order, and put any other arguments in `ctx.settings`.
    """

    def decorate(backward: Backward) -> Backward:
        @functools.wraps(backward)
        def choose(ctx: Any, *grads: Any) -> Any:
            if torch.compiler.is_compiling():
                return backward(ctx, *grads)
            if torch._C._is_any_autocast_enabled():  # the kernels need the forward pass's dtypes
                with torch._C._DisableAutocast():
                    return choose(ctx, *grads)
            if _is_plain(grads):
                return backward(ctx, *grads)
            fall_back("the kernels have no second or batched derivative")
            return reference_gradients(reference, ctx, grads)

        return choose

    return decorate


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply`, without the look at each argument that only torch.func needs."""
    return super(torch.autograd.Function, function).apply


def save_in(ctx: Any, tensors: Sequence[Optional[Tensor]], frozen: range = range(0)) -> None:
    """`ctx.save_for_backward`, for a node with many parameters. Read them with `saved_in`.

    Checkpointing takes as long as several launches for each saved tensor, and would only find the
    same parameter again. So there they are kept aside. So are packed weights, at the places
    `frozen`, which a hook that offloads activations would take for some.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    is_checkpoint = hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"
    if is_checkpoint or frozen:
        aside = nn.Parameter if is_checkpoint else None
        ctx.parameters = [t if type(t) is aside else None for t in tensors]
        ctx.parameters[frozen.start : frozen.stop] = tensors[frozen.start : frozen.stop]
        tensors = [t if p is None else None for t, p in zip(tensors, ctx.parameters)]
    ctx.save_for_backward(*tensors)


def saved_in(ctx: Any) -> Sequence[Any]:
    if not hasattr(ctx, "parameters"):
        return ctx.saved_tensors
    return [t if p is None else p for t, p in zip(ctx.saved_tensors, ctx.parameters)]


def _is_plain(grads: tuple[Optional[Tensor], ...]) -> bool:
    if torch.is_grad_enabled() or is_transforming():  # grad mode is on for `create_graph=True`
        return False
    is_batched = torch._C._functorch.is_legacy_batchedtensor  # for `is_grads_batched=True`
    return not any(grad is not None and is_batched(grad) for grad in grads)


def reference_gradients(
    reference: Callable[..., Any], ctx: Any, grads: tuple[Optional[Tensor], ...]
) -> tuple[Optional[Tensor], ...]:
    """The Function's gradients, from autograd on `reference(*ctx.saved_tensors, *ctx.settings)`."""
    create_graph = torch.is_grad_enabled()
    inputs = list(saved_in(ctx))
    if any(tensor is not None and tensor.grad_fn is ctx for tensor in inputs):
        raise RuntimeError(
            f"{ctx.name()} saves an output, but this derivative needs its inputs. Save those alone."
        )
    wanted = [index for index, needed in enumerate(ctx.needs_input_grad) if needed]
    with torch.enable_grad():
        for index in wanted:
            # Without the view, an input that was computed from another would be counted twice.
            inputs[index] = inputs[index].view_as(inputs[index])
            if not inputs[index].requires_grad:  # a placeholder for an input that wasn't kept
                inputs[index].requires_grad = True
        outputs = reference(*inputs, *getattr(ctx, "settings", ()))
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    used = [(y, dy) for y, dy in zip(outputs, grads) if dy is not None and y.requires_grad]
    found = torch.autograd.grad(
        [y for y, _ in used],
        [inputs[index] for index in wanted],
        [dy for _, dy in used],
        create_graph=create_graph,
        allow_unused=True,
    )
    by_index = dict(zip(wanted, found))
    return tuple(by_index.get(index) for index in range(len(ctx.needs_input_grad)))
