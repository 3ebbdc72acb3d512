"""How far rounding the terms of a backward pass's sums can move each gradient.

A gradient that is truly zero, as that of a lone key, or a small difference of large terms, is off
by far more than its own ulps. Stock code often hides that, where its two sums cancel exactly.
"""

import re
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..compat.torch import intercepting, is_in_backward, written_by
from ..model.nested import map_tensors
from .tensors import Tensors, distance, normal

RUNS = 4  # in one, the terms of a small gradient can move in ways that cancel
_SUMS = re.compile(r"(add|badd)?b?mm|mv|dot|sum|mean|add|r?sub|index_add")
# A fused step, such as a softmax's, sums in float32 whatever its dtype, and in any order.
_FUSED, _FUSED_ERROR = re.compile(r".*_backward(_data)?"), 4 * torch.finfo(torch.float32).eps


def floors_of_terms(
    run: Callable[[], Tensors], exact: Tensors, dtype: torch.dtype
) -> dict[str, float]:
    """`run()` gives `exact`, in float64. Its terms are moved by half an ulp of `dtype`."""
    moving = partial(_with_moved_terms, count().__next__, torch.finfo(dtype).eps / 2)
    with sdpa_kernel(SDPBackend.MATH), intercepting(moving):  # the other back ends hide their sums
        moved = [run() for _ in range(RUNS)]
    return {name: max(distance(found[name], exact[name]) for found in moved) for name in exact}


def _with_moved_terms(
    next_seed: Callable[[], int], error: float, op: Any, args: Any, kwargs: Any
) -> Any:
    name = op.overloadpacket.__name__
    error = _FUSED_ERROR if _FUSED.fullmatch(name) else error * bool(_SUMS.fullmatch(name))

    def moved(term: torch.Tensor) -> torch.Tensor:
        if term.dtype != torch.float64:
            return term
        return term + term * normal(term.shape, next_seed(), term.device) * error

    if error and is_in_backward() and not written_by(op, args, kwargs):
        args = map_tensors(moved, args)
    return op(*args, **kwargs)
