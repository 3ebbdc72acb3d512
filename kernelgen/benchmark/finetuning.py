"""A model as people fine-tune it, for the length of a block: with a LoRA, or in float32."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import util
from typing import Any

import torch

from ..core.errors import Refused
from ..model.quiet import own_randomness

RANK = 16


@contextmanager
def frozen(model: Any) -> Iterator[None]:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for weight in trained:
            weight.requires_grad_()


@contextmanager
def with_lora(model: Any, **options: Any) -> Iterator[None]:
    """PEFT's defaults on every linear layer, in float32, and with a B that has left zero.

    Models whose layers have the same names get the same adapter.
    """
    if util.find_spec("peft") is None:
        raise Refused("A LoRA needs PEFT: pip install peft")
    import peft

    config = peft.LoraConfig(**{"r": RANK, "target_modules": "all-linear"} | options)
    with frozen(model):
        with own_randomness(0), torch.no_grad():
            adapted = peft.get_peft_model(model, config)
            for name, weight in model.named_parameters():
                if "lora_B" in name:
                    weight.copy_(torch.randn(weight.shape) / 1024)
        try:
            yield
        finally:
            adapted.unload()


@contextmanager
def in_float32(model: Any) -> Iterator[None]:
    """As `Trainer(bf16=True)` keeps the weights. Buffers, such as rotary frequencies, stay."""
    before = {weight: weight.data for weight in model.parameters()}
    try:
        for weight in before:
            weight.data = weight.data.float()
        yield
    finally:
        for weight, data in before.items():
            weight.data = data
