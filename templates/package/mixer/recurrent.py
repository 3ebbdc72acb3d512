"""What the gated delta rule and Mamba-2 do alike, before their recurrence and after it."""

from typing import Any, Optional

from torch import Tensor
from torch.nn import functional as F

from .._support import backend
from .._support.runtime import needs_grad, use_kernel
from ..decoder import normalize, project_together
from ..decoder.children import how_to_compute
from . import gated_norm, reference
from .cache import States
from .span import Parts

if backend.AVAILABLE:
    from . import step_kernel


def is_step(x: Tensor, states: States) -> bool:
    return x.shape[1] == 1 and states.recurrent is not None


def project(
    x: Tensor, norm: Any, mask: Optional[Tensor], layers: list[Any], gain: float = 1.0
) -> Tensor:
    """The layers' outputs side by side, for `norm(x)` with zeros in place of padding."""
    if mask is not None:
        x, norm = normalize(x, norm), None
        x = (x * mask[:, :, None]).to(x.dtype)
    if gain != 1:
        x, norm = normalize(x, norm) * gain, None
    return project_together(x, norm, layers)[0]


def apply_gate(y: Tensor, gate: Tensor, norm: Any, shape: tuple[int, ...]) -> Tensor:
    """`y` is (batch, tokens, width). A norm that has to be called gets both in that `shape`."""
    if norm is None:
        return y * F.silu(gate.flatten(2))
    how = how_to_compute(norm)
    if type(how) is gated_norm.MixerNorm:
        return gated_norm.gated_norm(y, gate, *how.settings(norm))
    return norm(y.reshape(shape), gate.reshape(shape)).reshape(y.shape)


def end_step(
    y: Tensor,
    projected: Tensor,
    states: Any,
    parts: Parts,
    norm: Any,
    shape: tuple[int, ...],
    in_kernels: bool,
) -> Tensor:
    """`apply_gate` for one token, which also joins the window."""
    gate, how = parts.others[0], how_to_compute(norm)
    tensors = projected, states.window, states.length
    if in_kernels and type(how) is gated_norm.MixerNorm:
        weight, settings = how.settings(norm)
        is_plain = use_kernel(y, weight) and weight.is_contiguous() and not needs_grad(weight)
        if is_plain and gated_norm.fits(gate.width, gate.run, weight, settings):
            return step_kernel.forward(*tensors, parts, y, weight, settings)
    if in_kernels:
        step_kernel.forward(*tensors, parts, y)
    else:
        reference.slide(*tensors, parts)
    return apply_gate(y, gate.of(projected), norm, shape)
