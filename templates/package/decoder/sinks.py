"""Attention for one new token, in place of an eager function with sinks, such as gpt-oss's."""

from typing import Any, Callable, Optional

from torch import Tensor

from .._support.runtime import needs_grad, use_kernel
from .attention import are_harmless, attend_one, fits, scaling_of, takes


def attend_with_sinks(
    eager: Callable[..., Any],
    function: Callable[..., Any],
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    /,
    attention_mask: Optional[Tensor],
    *args: Any,
    s_aux: Optional[Tensor],
    **kwargs: Any,
) -> Any:
    """`attend` for a model whose `eager` function adds `s_aux`, (heads,), to each softmax's logits.

    The attention module's `Stock` covers `eager`, since its forward names that function.
    """
    if (
        q.shape[2] == 1
        and function is eager
        and not args
        and are_harmless(kwargs)
        and s_aux is not None
        and s_aux.shape == q.shape[1:2]
        and not needs_grad(q, k, v, s_aux, attention_mask)
        and use_kernel(s_aux)
        and takes(q)
        and fits(q, k, v, attention_mask, q.dtype)
    ):
        return attend_one(q, k, v, attention_mask, s_aux, scaling_of(q, kwargs)), None
    return function(module, q, k, v, attention_mask, *args, s_aux=s_aux, **kwargs)
