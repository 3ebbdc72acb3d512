"""Runs a published snippet on a small Qwen3, as a user who has never heard of kernelgen.

Arguments: the snippet, a folder for the checkpoint, and the device. Prints what it saw, as JSON.
"""

import json
import re
import sys

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM
from transformers.utils import kernel_config

snippet, checkpoint, device = sys.argv[1:]
if device == "cpu":  # the one thing that isn't stock
    kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES.append("cpu")

torch.manual_seed(0)
torch.set_grad_enabled(False)
sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "vocab_size": 128}
stock = Qwen3ForCausalLM(
    Qwen3Config(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
)
for parameter in stock.parameters():
    parameter.normal_(std=0.3)
stock.save_pretrained(checkpoint)
tokens = torch.randint(128, (2, 5), device=device)
expected = stock.to(device).eval()(tokens).logits

snippet = re.sub(r'(?<=from_pretrained\()\s*"[^"]+"', lambda _: repr(checkpoint), snippet)
names = {}
exec(snippet.replace('device_map="cuda"', f"device_map={device!r}"), names)
model = names["model"]
forward = model.model.layers[0].post_attention_layernorm.forward
seen = {
    "error": (model(tokens).logits - expected).abs().max().item(),
    "forward": forward.__qualname__,
    "file": forward.__code__.co_filename,
    "imported_kernelgen": "kernelgen" in sys.modules,
}
print(json.dumps(seen))
