"""The `logits` of a model's output: a tensor whose values are computed if someone reads them."""

import functools
import weakref
from typing import Any, Callable, NoReturn, Optional

import torch
from torch import Tensor

from .deferred import Deferred, Head, LogitsUnavailable

aten = torch.ops.aten


def late_logits(logits: Deferred, loss: Any, head: torch.nn.Module) -> Tensor:
    """Gradients flow through them as through the stock logits."""
    source = _Source(logits, head)
    if isinstance(loss, Tensor) and loss.requires_grad:
        loss.register_hook(functools.partial(_keep_after_backward, weakref.ref(source)))
    return _Logits.apply(logits, source, *logits.head[:3])


class _Source:
    """The head's input and weights, for as long as someone holds logits that may need them."""

    def __init__(self, logits: Deferred, layer: torch.nn.Module) -> None:
        self.logits, self.layer = logits, layer
        self.checksum = _checksum(*logits.head[:3])
        self.copies: Optional[list[Any]] = None

    def keep(self) -> None:
        """Copy them, so that the logits can still be computed after an optimizer's step."""
        if self.copies is None and self.layer.weight is self.logits.head.weight:
            self.copies = [t if t is None else t.detach().clone() for t in self.logits.head[:3]]

    def compute(self, dtypes: tuple) -> Tensor:
        hidden, weight, bias = self.copies or self.logits.head[:3]
        is_resharded = self.copies is None and self.layer.weight is not weight
        if is_resharded or not torch.equal(self.checksum, _checksum(hidden, weight, bias)):
            raise LogitsUnavailable("the head's weight or input has since been changed or sharded")
        head = self.logits.head._replace(hidden=hidden, weight=weight, bias=bias, with_grad=False)
        with torch.inference_mode(False):  # the values are cached, and autograd may save them later
            return functools.reduce(Tensor.to, dtypes, _replayed(self.logits, head))


def _keep_after_backward(held: weakref.ref, dloss: Tensor) -> None:
    """A backward pass is the sign of a step to come. When it ends, there is room for a copy.

    `Trainer` has dropped the logits by then, and pays nothing.
    """

    def keep() -> None:
        source = held()
        if source is not None and any(p.requires_grad for p in source.layer.parameters()):
            source.keep()

    torch.autograd.Variable._execution_engine.queue_callback(keep)


@torch.no_grad()
def _checksum(*tensors: Optional[Tensor]) -> Tensor:
    """A tensor's version wouldn't do: some optimizers write to it without counting."""
    sums = [t.sum(-1, dtype=torch.float32) if t.ndim > 1 else t for t in tensors if t is not None]
    return torch.cat([s.flatten().float() for s in sums]).view(torch.int32)  # so NaN equals NaN


def _replayed(logits: Deferred, head: Head) -> Tensor:
    return Deferred(head, logits.shape, logits.dtype, logits.steps).compute()


class LateLogits(Tensor):
    """It has no memory of its own. Each operation on it runs on the computed values."""

    source: _Source
    cached: Any  # computes the values, once

    @staticmethod
    def __new__(cls, source: _Source, dtypes: tuple, cached: Any = None) -> Any:
        """`dtypes` are those that the logits have been cast to, in turn."""
        like = source.logits
        self = Tensor._make_wrapper_subclass(cls, like.shape, dtype=dtypes[-1], device=like.device)
        torch._C._set_throw_on_mutable_data_ptr(self)  # or C++ code would follow a null pointer
        self.source, self.dtypes = source, dtypes
        self.cached = cached or functools.cache(lambda: source.compute(dtypes))
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _asks_for_gradient(func, args):
            _refuse_gradient()
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, x = kwargs or {}, args[0]
        # DDP and Accelerate copy and cast a model's outputs, which is no reason to compute them.
        if isinstance(x, cls) and not x.cached.cache_info().currsize:
            same_view = func is aten.view.default and x.shape == tuple(args[1])
            if same_view or func is aten.detach.default:
                return cls(x.source, x.dtypes, x.cached)
            if func is aten.clone.default:
                x.source.keep()
                return cls(x.source, x.dtypes)
            if func is aten._to_copy.default and kwargs.get("device", x.device) == x.device:
                return cls(x.source, (*x.dtypes, kwargs.get("dtype") or x.dtype))
        return func(*_values(args), **{name: _values(value) for name, value in kwargs.items()})


def _asks_for_gradient(func: Any, args: Any) -> bool:
    if func is Tensor.register_hook:  # FSDP hooks every output, only to learn that a pass has begun
        return not getattr(args[1], "__module__", "").startswith("torch.distributed.")
    if func is torch.autograd.grad:
        return any(isinstance(tensor, LateLogits) for tensor in args[1])
    return func is Tensor.retain_grad or func == Tensor.grad.__get__


def _refuse_gradient(*_: Any) -> NoReturn:
    raise LogitsUnavailable("its gradient doesn't pass through them")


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
    def forward(ctx: Any, logits: Deferred, source: _Source, *tensors: Optional[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.logits = logits
        ctx.register_hook = ctx.register_prehook = _refuse_gradient  # `ctx` is their `grad_fn`
        return LateLogits(source, (logits.dtype,))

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
