"""Ten modules of Transformers that have no recipe: each at a given width, with its arguments."""

from importlib import import_module

import torch
import transformers
from transformers.activations import XIELUActivation


def _class(model, name):
    return getattr(import_module(f"transformers.models.{model}.modeling_{model}"), name)


def _rows(width, count=1):
    return [torch.randn(2, 7, width) for _ in range(count)]


def _configured(model, name, config, inputs=1):
    def make(width):
        sizes = {"hidden_size": width, "intermediate_size": width * 27 // 10}
        settings = getattr(transformers, config)(**sizes, num_attention_heads=1)
        return _class(model, name)(settings), _rows(width, inputs)

    return make


def _grouped(model, name):
    return lambda width: (_class(model, name)(width, width // 4), _rows(width, 2))


# Each with its width in a released model.
MODULES = {
    "Qwen3NextRMSNormGated": (
        lambda width: (
            _class("qwen3_next", "Qwen3NextRMSNormGated")(width),
            [torch.randn(14, width), torch.randn(14, width)],
        ),
        128,
    ),
    "BambaRMSNormGated": (_grouped("bamba", "BambaRMSNormGated"), 8192),
    "Zamba2RMSNormGated": (_grouped("zamba2", "Zamba2RMSNormGated"), 5120),
    "Dinov2LayerScale": (_configured("dinov2", "Dinov2LayerScale", "Dinov2Config"), 768),
    "NoNorm": (lambda width: (_class("mobilebert", "NoNorm")(width), _rows(width)), 512),
    "Snake1d": (lambda width: (_class("dac", "Snake1d")(width), [torch.randn(2, width, 37)]), 96),
    "XIELUActivation": (lambda width: (XIELUActivation(dtype=torch.float32), _rows(width)), 21504),
    "BertSelfOutput": (_configured("bert", "BertSelfOutput", "BertConfig", 2), 768),
    "ModernBertPredictionHead": (
        _configured("modernbert", "ModernBertPredictionHead", "ModernBertConfig"),
        768,
    ),
    "BitNetMLP": (_configured("bitnet", "BitNetMLP", "BitNetConfig"), 2560),
}
_WITH_A_RECIPE = {
    "LlamaRMSNorm": (lambda width: (_class("llama", "LlamaRMSNorm")(width), _rows(width)), 4096)
}


def make(name, width):
    torch.manual_seed(0)
    module, args = {**MODULES, **_WITH_A_RECIPE}[name][0](width)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.numel() == max(parameter.shape):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module.eval(), args
