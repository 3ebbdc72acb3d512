"""The `logits` of a model's output: a tensor whose values are computed if someone reads them."""

import functools
from typing import Any, Callable, Optional

import torch
from torch import Tensor

from .deferred import Deferred, Head, LogitsUnavailable

aten = torch.ops.aten


def late_logits(logits: Deferred, head: torch.nn.Module) -> Tensor:
    """Gradients flow through them as through the stock logits."""
    tensors = logits.head[:3]
    before = _checksum(*tensors)

    def compute() -> Tensor:
        if head.weight is not logits.head.weight or not torch.equal(before, _checksum(*tensors)):
            raise LogitsUnavailable("the head's weight or input has since been changed or sharded")
        return _replayed(logits, logits.head._replace(with_grad=False))

    return _Logits.apply(logits, compute, *tensors)


@torch.no_grad()
def _checksum(*tensors: Optional[Tensor]) -> Tensor:
    """A tensor's version wouldn't do: some optimizers write to it without counting."""
    sums = [t.sum(-1, dtype=torch.float32) if t.ndim > 1 else t for t in tensors if t is not None]
    return torch.cat([s.flatten().float() for s in sums]).view(torch.int32)  # so NaN equals NaN


def _replayed(logits: Deferred, head: Head) -> Tensor:
    return Deferred(head, logits.shape, logits.dtype, logits.steps).compute()


class LateLogits(Tensor):
    """It has no memory of its own. Each operation on it runs on the computed values."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    compute: Callable[[], Tensor]
    cached: Any  # `compute`, run once

    @staticmethod
    def __new__(cls, like: Any, dtype: torch.dtype, compute: Any, cached: Any = None) -> Any:
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtype, device=like.device)
        torch._C._set_throw_on_mutable_data_ptr(self)  # or C++ code would follow a null pointer
        self.compute, self.cached = compute, cached or functools.cache(compute)
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, x = kwargs or {}, args[0]
        # DDP and Accelerate copy and cast a model's outputs, which is no reason to compute them.
        if isinstance(x, cls) and not x.cached.cache_info().currsize:
            compute, dtype = x.compute, kwargs.get("dtype") or x.dtype
            same_view = func is aten.view.default and x.shape == tuple(args[1])
            if same_view or func is aten.detach.default:
                return cls(x, dtype, compute, x.cached)
            copies = func in (aten.clone.default, aten._to_copy.default)
            if copies and kwargs.get("device", x.device) == x.device:
                return cls(x, dtype, lambda: compute().to(dtype))
        return func(*_values(args), **{name: _values(value) for name, value in kwargs.items()})


def _values(thing: Any) -> Any:
    if isinstance(thing, (tuple, list)):
        return [_values(item) for item in thing]
    return thing.cached() if isinstance(thing, LateLogits) else thing


def _on_values(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self.cached(), name)(*args, **kwargs)


# These read a tensor's memory without going through the dispatcher.
_DIRECT = "data_ptr untyped_storage numpy tolist __dlpack__ __repr__ __reduce_ex__ __deepcopy__"
for _name in _DIRECT.split():
    setattr(LateLogits, _name, _on_values(_name))


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Deferred, compute: Any, *tensors: Optional[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.logits = logits
        return LateLogits(logits, logits.dtype, compute)

    @staticmethod
    def backward(ctx: Any, dlogits: Optional[Tensor]) -> tuple[Optional[Tensor], ...]:
        if dlogits is None:  # DDP passes every output on, used or not
            return (None,) * 5
        needed = ctx.needs_input_grad[2:]
        with torch.enable_grad():  # without the views, a tied weight would be counted twice
            tensors = [None if t is None else t.view_as(t) for t in ctx.saved_tensors]
        logits = _replayed(ctx.logits, Head._make([*tensors, *ctx.logits.head[3:]]))
        inputs = [tensor for tensor, need in zip(tensors, needed) if need]
        again = torch.is_grad_enabled()  # for a second derivative
        grads = iter(torch.autograd.grad(logits, inputs, dlogits, create_graph=again))
        return None, None, *(next(grads) if need else None for need in needed)
