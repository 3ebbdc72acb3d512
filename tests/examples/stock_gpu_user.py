"""Loads a build through the stock KernelConfig, and prints the kernels that a profile shows."""

import json
import os
import sys

project, layer, checkpoint = sys.argv[1:]
os.environ["LOCAL_KERNELS"] = f"owner/repo={project}"

import torch  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM, KernelConfig  # noqa: E402

KEYS = {
    "CustomRMSNorm": "RMSNorm",
    "RMSNormMLP": (
        ("RMSNorm", "model.layers.*.post_attention_layernorm"),
        ("MLP", "model.layers.*.mlp"),
    ),
}


def launched(action):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        action()
        torch.cuda.synchronize()
    return sorted({event.name for event in profile.events()})


config = AutoConfig.from_pretrained(f"{project}/model-config.json")
tokens = torch.randint(1000, (1, 32), device="cuda")
with torch.device("cuda"):
    stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
stock.save_pretrained(checkpoint)

value = (f"owner/repo:{layer}", {"version": 1, "trust_remote_code": True})
kernels = KernelConfig({KEYS[layer]: value}, inherit_mapping=False)
model = AutoModelForCausalLM.from_pretrained(
    checkpoint, use_kernels=True, kernel_config=kernels, device_map="cuda"
)
seen = {"generate": launched(lambda: model.generate(tokens, max_new_tokens=4, do_sample=False))}

losses = [stock(tokens, labels=tokens).loss.item()]
optimizer = torch.optim.SGD(model.train().parameters(), lr=0.1)


def step():
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    losses.append(loss.item())


seen["train"] = launched(step)
step()
print(json.dumps({**seen, "losses": losses, "imported_kernelgen": "kernelgen" in sys.modules}))
