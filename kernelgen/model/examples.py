"""Example inputs: the user's own, for a model whose inputs kernelgen can't guess."""

from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from torch import Tensor
from transformers import PreTrainedModel

from ..core.errors import UsageError, one_line, suggest
from .feed import arguments_of

EXAMPLES = "example-inputs.safetensors"  # beside a model's config, or a project's copy of it
MAX_BYTES = 16 * 2**20
_HOW = "Save the keyword arguments of one forward call with safetensors.torch.save_file."


def read_examples(path: Path, model_class: type[PreTrainedModel]) -> dict[str, Tensor]:
    if not path.is_file():
        raise UsageError(f"There is no file {path}.", _HOW)
    if (size := path.stat().st_size) > MAX_BYTES:
        raise UsageError(
            f"{path} has {size / 2**20:.0f} MiB, and example inputs may have {MAX_BYTES // 2**20}.",
            "Save one short example.",
        )
    try:
        examples = safetensors.torch.load(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} isn't a safetensors file ({one_line(error)}).", _HOW) from None
    if not examples:
        raise UsageError(f"{path} holds no tensor.", _HOW)
    taken = [name for name in arguments_of(model_class) if name not in ("self", "kwargs")]
    for name, tensor in examples.items():
        if name not in taken:
            raise UsageError(
                f"{path} holds {name}, which {model_class.__name__} doesn't take.",
                suggest(name, taken),
            )
        if not tensor.numel() or not tensor.double().isfinite().all():
            raise UsageError(f"{name} in {path} is empty or isn't finite.", _HOW)
    ordered = sorted(examples, key=lambda n: (n.endswith("input_ids"), "decoder" in n, n))
    return {n: t.float() if (t := examples[n]).is_floating_point() else t for n in ordered}


def dump_examples(examples: Mapping[str, Tensor]) -> bytes:
    return safetensors.torch.save(dict(examples))
