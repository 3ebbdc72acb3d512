"""The gated delta rule's mixer, as in Qwen3.5. The scan over many tokens stays Transformers'."""

import functools
from typing import Any, NamedTuple, Optional

import torch
from torch import Tensor

from .._support import backend
from .._support.autograd import backward_or_reference, quick_apply
from .._support.runtime import needs_grad, use_kernel
from ..decoder import Around, call, run
from . import reference
from .cache import remember
from .convolution import convolve_parts, fits_one, states_for, stock_function
from .recurrent import apply_gate, end_step, is_step, project
from .span import Parts, in_turns

if backend.AVAILABLE:
    from . import delta_kernel as kernel

SCAN = "chunk_gated_delta_rule"


class GatedDelta(NamedTuple):
    """Strings name the mixer's children, and the attribute that holds a key head's size."""

    projections: tuple[str, ...]  # whose outputs are q, k, v, the norm's gate, b and a
    conv: str
    norm: str
    out: str
    key_size: str
    activation: Optional[str] = "silu"
    by_key_head: bool = False  # q, k, v and the gate take turns, and so do b and a
    beta_scale: float = 1.0

    def forward(
        self,
        module: Any,
        around: Around,
        /,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Optional[Tensor] = None,
        **kwargs: Any,
    ) -> Tensor:
        x, mask, cache = hidden_states, attention_mask, kwargs.pop("cache_params", cache)
        sequences, ends = kwargs.get("seq_idx"), kwargs.get("cu_seq_lens_q")
        states = states_for(module, x, cache, module.layer_idx, sequences if ends is None else ends)
        if states is None or (ends is None and sequences is not None):
            return call(module, around, x, cache=cache, attention_mask=mask, **kwargs)
        children, a_log, dt_bias = module._modules, module.A_log, module.dt_bias
        conv, norm = children[self.conv], children[self.norm]
        projected = project(x, around.norm, mask, [children[name] for name in self.projections])
        batch, tokens, width = projected.shape
        heads, key_size = len(a_log), getattr(module, self.key_size)
        parts = _parts(self, width, len(conv.weight), heads, key_size)
        by_head = -1, parts.convolved[2].width // heads

        if is_step(x, states):
            state: Any = states.recurrent
            fits = state.shape == (batch, heads, key_size, by_head[1]) and len(dt_bias) == heads
            fits = fits and fits_one(projected, conv, states, parts, state, a_log, dt_bias)
            step: Any = kernel.step if fits else reference.delta_step
            tensors = conv.weight, conv.bias, states.window, state, a_log, dt_bias
            y = step(projected, *tensors, parts, self.beta_scale)
            y = end_step(y, projected, states, parts, norm, by_head, fits)
            return run(children[self.out], around.after(), y)

        if ends is not None and sequences is None:
            sequences = _sequences(ends, batch, tokens)
        q, k, v, gate, b, a = convolve_parts(
            projected, conv.weight, conv.bias, states.window, sequences, None, parts
        )
        beta, decay = gates(b, a, a_log, dt_bias, self.beta_scale)
        y, state = stock_function(module, SCAN)(
            q.view(batch, tokens, -1, key_size),
            k.view(batch, tokens, -1, key_size),
            v.view(batch, tokens, heads, -1),
            g=decay,
            beta=beta,
            initial_state=states.recurrent,
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=kwargs.pop("cu_seq_lens_q", None),
            **kwargs,
        )
        if cache is not None:
            remember(cache, module.layer_idx, projected, parts, conv.weight.shape[2])
            cache.update_recurrent_state(state, module.layer_idx)
        y = apply_gate(y.flatten(2), gate, norm, by_head)
        return run(children[self.out], around.after(), y)


@functools.cache
def _parts(mixer: GatedDelta, width: int, channels: int, heads: int, key_size: int) -> Parts:
    values = width - channels - 2 * heads
    keys = (channels - values) // 2
    turns = keys // key_size if mixer.by_key_head else 1
    q, k, v, gate = in_turns((keys, keys, values, values), width, 0, turns)
    b, a = in_turns((heads, heads), width, channels + values, turns)
    return Parts((q, k, v), (gate, b, a), mixer.activation)


def _sequences(ends: Tensor, batch: int, tokens: int) -> Tensor:
    """The scan keeps packed sequences apart by their `ends`, so the convolution has to as well."""
    places = torch.arange(batch * tokens, device=ends.device, dtype=ends.dtype)
    return torch.bucketize(places, ends, out_int32=True, right=True).view(batch, tokens)


def gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, scale: float) -> tuple[Tensor, ...]:
    """`reference.delta_gates`."""
    is_alike = (b.shape, b.stride()) == (a.shape, a.stride())
    has_all = a_log.shape == dt_bias.shape == (b.shape[2] * b.shape[3],)
    if not (use_kernel(b, a, a_log, dt_bias) and is_alike and has_all):
        return reference.delta_gates(b, a, a_log, dt_bias, scale)
    tensors = b, a, a_log.contiguous(), dt_bias.contiguous()
    return _apply(*tensors, scale) if needs_grad(*tensors) else kernel.gates(*tensors, scale)


class _Gates(torch.autograd.Function):
    """Takes the arguments of `reference.delta_gates`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*inputs[:4])
        ctx.settings = inputs[4:]
        return kernel.gates(*inputs)

    @staticmethod
    @backward_or_reference(reference.delta_gates)
    def backward(ctx: Any, *grads: Tensor) -> tuple[Optional[Tensor], ...]:
        inputs = ctx.saved_tensors, *ctx.settings, ctx.needs_input_grad[2:4]
        return *kernel.gate_gradients([grad.contiguous() for grad in grads], *inputs), None


_apply = quick_apply(_Gates)
