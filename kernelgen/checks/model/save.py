"""`save_pretrained` gives back the stock model's checkpoint, bit for bit."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from ..harness.subject import Subject
from ..harness.tensors import Tensors, dtype_name, same_bits
from ..harness.verdict import by_stock, fail_on, failing_as, some

_CAUSE = (
    "a rule can't be reversed. Write literal patterns, not regexes or prefixes; and parts of "
    "unequal size need a Concatenate subclass that splits them back."
)


def run(subject: Subject) -> str:
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    for dtype in (torch.float32, torch.bfloat16):
        subject.step(f"Loading in {dtype_name(dtype)} and saving")
        with by_stock():
            expected = _read(models.save(models.load_stock(dtype=dtype)))
        with failing_as(_CAUSE, subject.package):
            saved = _read(models.save(models.load(dtype=dtype)))
        changed = [n for n in expected if n in saved and not same_bits(saved[n], expected[n])]
        found = {
            "lacks": sorted(expected.keys() - saved.keys()),
            "has the foreign": sorted(saved.keys() - expected.keys()),
            "has other values for": changed,
        }
        fail_on([f"The saved checkpoint {how} {some(n)}." for how, n in found.items() if n], _CAUSE)
    return f"All {len(expected)} tensors come back bit for bit, in float32 and bfloat16."


def _read(folder: Path) -> Tensors:
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}
