"""A norm inside an attention module that isn't next to the rotary step, as in latent attention."""

from typing import Any

from torch import Tensor, nn

from .._support.runtime import is_unhooked
from ..rms_norm import rms_norm


def rms_norm_of(norm: nn.Module, x: Tensor, eps: float, **variant: Any) -> Tensor:
    """`norm(x)`, in one launch unless the module has to be called."""
    return rms_norm(x, norm.weight, eps, **variant) if is_unhooked(norm) else norm(x)
