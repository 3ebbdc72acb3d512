"""Reading linear layers and their LoRAs. Nothing is kept, so a switch counts at the next call."""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from .._support import backend
from .._support.projection import READERS, Lora, Projection, projection_of
from .._support.runtime import fall_back
from .._support.stock import Stock, has_own_code, is_bare, is_stock, runs_only_forward
from .._support.stock_code import fingerprint, home_of

_LORAS = {  # PEFT's classes, and the `fingerprint` of their forward in 0.18 to 0.22
    ("peft.tuners.lora.layer", "Linear"): "193c79b574c4",
    ("peft.tuners.lora.bnb", "Linear4bit"): "ee19bf4db205",
}
DROPOUT, IDENTITY = Stock(nn.Dropout), Stock(nn.Identity)


def is_lora(layer: Any) -> bool:
    return _class_of(layer) in _LORAS


def _class_of(layer: Any) -> tuple[str, str]:
    return type(layer).__module__, type(layer).__name__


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
    if torch.compiler.is_compiling():
        return None
    return _read_lora(layer, x) if is_lora(layer) else _read_base(layer, x)


def _read_base(layer: Any, x: Tensor) -> Optional[Projection]:
    read = READERS.get(_class_of(layer))
    if read is None:
        return projection_of(layer)
    if home_of(type(layer).forward) != type(layer).__module__:
        return None
    # Without tensor cores, only one row is faster here than in the library's own kernel.
    is_fast = x.numel() == x.shape[-1] or backend.has_tensor_cores(x.get_device())
    return read(layer, x) if is_fast and runs_only_forward(layer, layer.__dict__) else None


def _read_lora(layer: Any, x: Tensor) -> Optional[Projection]:
    """The weights of a plain LoRA layer with at most one active adapter."""
    if not _runs_pefts_code(layer):
        return None
    children = layer._modules
    base, is_disabled = _read_base(children["base_layer"], x), layer.disable_adapters
    if base is None or (is_disabled and layer.merged):  # that call would unmerge it
        return None
    of_a = children["lora_A"]._modules
    names = [] if is_disabled or layer.merged else [n for n in layer.active_adapters if n in of_a]
    if not names:
        return base
    name = names[0]
    if base.packing and not has_own_code(nn.Linear):  # a plain base layer has just shown that
        return None
    if len(names) > 1 or name in layer.lora_variant or not layer.cast_input_dtype_enabled:
        return None
    a, b = _factor(of_a[name]), _factor(children["lora_B"]._modules[name])
    gain, rate = layer.scaling[name], _rate(children["lora_dropout"]._modules[name])
    if a is None or b is None or rate is None or not isinstance(gain, (int, float)):
        return None
    # Under autocast, the class for 4 bits doesn't cast its input before the dropout.
    keeps_dtype = type(layer).__name__ == "Linear4bit" and torch.is_autocast_enabled()
    lora = Lora(a, b, None, gain, rate, x.dtype if keeps_dtype else None)
    return (
        Projection(*base[:2], lora, base.packing)
        if backend.has_tensor_cores(x.get_device())
        else None
    )


def _runs_pefts_code(layer: Any) -> bool:
    forward, known = type(layer).forward, _LORAS[_class_of(layer)]
    if home_of(forward) != type(layer).__module__ or not is_bare(layer, layer.__dict__):
        return False
    return fingerprint(forward) == known or fall_back("PEFT's LoRA layer has changed")


def _factor(layer: Any) -> Optional[Tensor]:
    """A or B. The code of `nn.Linear` is known to be its own."""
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
