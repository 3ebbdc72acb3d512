"""Reading PEFT's LoRA layer where it lies. Nothing is kept, so a switch counts at the next call."""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._support import backend
from .._support.projection import Lora, Projection, projection_of
from .._support.runtime import fall_back
from .._support.stock import Stock, is_bare, is_stock
from .._support.stock_code import fingerprint, home_of

_HOME = "peft.tuners.lora.layer"
_FORWARD = "193c79b574c4"  # its `fingerprint` in PEFT 0.18 to 0.22
DROPOUT, IDENTITY = Stock(nn.Dropout), Stock(nn.Identity)


def is_lora(layer: Any) -> bool:
    return type(layer).__module__ == _HOME and type(layer).__name__ == "Linear"


def read_layers(layers: list[Any], x: Tensor) -> Optional[list[Projection]]:
    """Each layer's weights and LoRA, or None if they have to be called on `x`."""
    found = []
    for layer in layers:
        projection = projection_of(layer) if type(layer) is nn.Linear else _read(layer, x)
        if projection is None:
            return None
        found.append(projection)
    return found


def _read(layer: Any, x: Tensor) -> Optional[Projection]:
    """The weights of a plain LoRA layer with at most one active adapter."""
    if torch.compiler.is_compiling() or not (is_lora(layer) and _runs_pefts_code(layer)):
        return None
    children = layer._modules
    base, is_disabled = projection_of(children["base_layer"]), layer.disable_adapters
    if base is None or (is_disabled and layer.merged):  # that call would unmerge it
        return None
    of_a = children["lora_A"]._modules
    names = [] if is_disabled or layer.merged else [n for n in layer.active_adapters if n in of_a]
    if not names:
        return base
    name = names[0]
    if len(names) > 1 or name in layer.lora_variant or not layer.cast_input_dtype_enabled:
        return None
    a, b = _factor(of_a[name]), _factor(children["lora_B"]._modules[name])
    gain, rate = layer.scaling[name], _rate(children["lora_dropout"]._modules[name])
    if a is None or b is None or rate is None or not isinstance(gain, (int, float)):
        return None
    lora = Lora(a, b, None, gain, rate)
    return Projection(*base[:2], lora) if backend.has_tensor_cores(x.get_device()) else None


def _runs_pefts_code(layer: Any) -> bool:
    forward = type(layer).forward
    if home_of(forward) != _HOME or not is_bare(layer, layer.__dict__):
        return False
    return fingerprint(forward) == _FORWARD or fall_back("PEFT's LoRA layer has changed")


def _factor(layer: Any) -> Optional[Tensor]:
    """A or B. The base layer has just shown that the code of `nn.Linear` is its own."""
    state = layer.__dict__
    is_plain = type(layer) is nn.Linear and is_bare(layer, state)
    weights = state["_parameters"]
    return weights.get("weight") if is_plain and weights.get("bias", True) is None else None


def _rate(dropout: Any) -> Optional[float]:
    if type(dropout) is nn.Identity:
        return 0.0 if is_stock(dropout, IDENTITY) else None
    if not is_stock(dropout, DROPOUT) or dropout.inplace or dropout.p == 1:
        return None
    return dropout.p if dropout.training else 0.0
