"""Generate text with a kernel project: python examples/generate.py "What is a GPU kernel?"

On a GPU this runs the Triton kernels. On a CPU it runs their PyTorch references, or with
TRITON_INTERPRET=1 the kernels themselves, slowly.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoTokenizer

import kernelgen

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--kernel", default=Path(__file__).with_name("rmsnorm-mlp"))
parser.add_argument("--tokens", type=int, default=32)
arguments = parser.parse_args()

device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
model = kernelgen.from_pretrained(arguments.model, arguments.kernel, device_map=device, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
inputs = tokenizer.apply_chat_template(
    [{"role": "user", "content": arguments.prompt}], add_generation_prompt=True, return_tensors="pt"
).to(device)
output = model.generate(**inputs, max_new_tokens=arguments.tokens, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
