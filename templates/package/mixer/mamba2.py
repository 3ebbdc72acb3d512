"""Mamba-2's mixer. The scan over many tokens stays Transformers' choice."""

import functools
import sys
from dataclasses import replace
from typing import Any, NamedTuple, Optional

from torch import Tensor

from .._support import backend
from ..decoder import Around, call, run
from . import reference
from .cache import remember
from .convolution import convolve_parts, fits_one, has_hub_kernel, states_for, stock_function
from .recurrent import apply_gate, end_step, is_step, project
from .span import Parts, in_turns

if backend.AVAILABLE:
    from . import mamba2_kernel as kernel

SCAN, WHOLE_SCAN = "mamba_chunk_scan_combined", "mamba_split_conv1d_scan_combined"
_SCAN_WITH_CACHE = "mamba2_scan_forward"  # which also fixes the names of the mixer's attributes


class Mamba2(NamedTuple):
    """Strings name the mixer's children, and its attributes."""

    projection: str  # whose outputs are the gate, x, B, C and the time step
    conv: str
    norm: Optional[str]  # without one, the gate's SiLU multiplies the scan's result
    out: str
    activation: Optional[str] = "silu"
    input_gain: Optional[str] = None  # a number that multiplies the projection's input
    output_gains: Optional[str] = None  # a vector that multiplies its output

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
        states = states_for(module, x, cache, module.layer_idx, kwargs.get("seq_idx"))
        if (
            states is None
            or has_hub_kernel(module, _SCAN_WITH_CACHE)
            or (module.training and cache is None and _trains_in_one_function(module, x))
            or (mask is not None and is_step(x, states))
        ):
            return call(module, around, x, cache=cache, attention_mask=mask, **kwargs)
        children, parameters = module._modules, (module.A_log, module.dt_bias, module.D)
        conv, norm = children[self.conv], self.norm and children[self.norm]
        gain = getattr(module, self.input_gain) if self.input_gain else 1.0
        projected = project(x, around.norm, mask, [children[self.projection]], gain)
        (batch, tokens, width), dtype = projected.shape, projected.dtype
        if self.output_gains:
            projected = projected * getattr(module, self.output_gains)
        heads, state_size = len(module.A_log), module.ssm_state_size
        parts = _parts(width, len(conv.weight), heads, self.activation)
        shape = batch, tokens, parts.convolved[0].width

        if is_step(x, states):
            state: Any = states.recurrent
            fits = state.shape == (batch, heads, shape[2] // heads, state_size)
            fits = fits and all(len(parameter) == heads for parameter in parameters)
            fits = fits and fits_one(projected, conv, states, parts, state, *parameters)
            step: Any = kernel.step if fits else reference.mamba2_step
            y = step(projected, conv.weight, conv.bias, states.window, state, *parameters, parts)
            y = end_step(y, projected, states, parts, norm, shape, fits)
            return run(children[self.out], around.after(), y.to(dtype))

        tensors = conv.weight, conv.bias, states.window, kwargs.get("seq_idx"), mask
        x, b, c, gate, dt = convolve_parts(projected, *tensors, parts)
        y = stock_function(module, SCAN)(
            x.view(batch, tokens, heads, -1),
            dt.flatten(2),
            -module.A_log.float().exp(),
            b.view(batch, tokens, -1, state_size),
            c.view(batch, tokens, -1, state_size),
            chunk_size=module.chunk_size,
            D=module.D,
            z=None,
            return_final_states=cache is not None,
            dt_bias=module.dt_bias,
            dt_softplus=True,
            initial_states=states.recurrent,
            dt_limit=module.time_step_limit,
            **kwargs,
        )
        if cache is not None:
            y, state = y
            remember(cache, module.layer_idx, projected, parts, conv.weight.shape[2])
            cache.update_recurrent_state(state, module.layer_idx)
        y = apply_gate(y.flatten(2), gate, norm, shape)
        return run(children[self.out], around.after(), y.to(dtype))


@functools.cache
def _parts(width: int, channels: int, heads: int, activation: Optional[str]) -> Parts:
    inner = width - channels - heads
    shared = (channels - inner) // 2
    gate, *convolved, dt = in_turns((inner, inner, shared, shared, heads), width)
    spans = tuple(replace(span, channel=span.channel - inner) for span in convolved)
    return Parts(spans, (gate, dt), activation)


def _trains_in_one_function(module: Any, x: Tensor) -> bool:
    """With `mamba-ssm`, Transformers' scan for training takes in all but the first projection."""
    return has_hub_kernel(module, WHOLE_SCAN) or (x.is_cuda and "mamba_ssm" in sys.modules)
