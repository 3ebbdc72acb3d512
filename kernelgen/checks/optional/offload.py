"""With its layers offloaded by a `device_map`, the model runs and saves as the stock one does."""

import tempfile
from collections.abc import Iterator
from itertools import cycle
from typing import Any

import torch
from torch import nn

from ...compare.whole_model import compare, without_cache
from ..harness.subject import Subject
from ..harness.training import require_stock_checkpoint
from ..harness.verdict import Skipped, by_stock, failing_as, summary

_CAUSE = (
    "an offloaded layer has its weights only while it is being called. Call a hooked child as a "
    "module; don't read `child.weight`."
)


def run(subject: Subject) -> str:
    models = subject.models
    places = ["disk", "cpu"] if subject.gpu else ["disk"]
    device_map = _device_map(models.kernel, "", 0 if subject.gpu else "cpu", cycle(places))
    if "disk" not in device_map.values():
        raise Skipped("The model has no stack of layers to offload.")

    def options() -> dict[str, Any]:
        return {"device_map": device_map, "offload_folder": tempfile.mkdtemp(dir=subject.scratch)}

    with by_stock(), torch.no_grad():
        stock = models.load_stock(**options())
        stock(**models.inputs(1, 1), **without_cache(stock))
    subject.step("Loading with the layers offloaded")
    model, shares = models.load(**options()), []
    with failing_as(_CAUSE, subject.package):
        for batch, tokens in ((2, 5), (1, 1)):
            subject.step(f"{batch}x{tokens} tokens, float32, with the layers offloaded")
            shares.append(compare(model, models.stock, models.inputs(batch, tokens)))
        subject.step("Saving with the layers offloaded")
        require_stock_checkpoint(subject, models.save(model), _CAUSE)
    what = f"With layers on {' and '.join(places)}, the output and the saved checkpoint match"
    return subject.proved(summary(what, *shares))


def _device_map(module: nn.Module, prefix: str, device: Any, places: Iterator[str]) -> dict:
    """Each layer of a stack goes to the next of `places`, and all else stays on `device`."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    found = {prefix + name: device for name, _ in own}
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList):
            found[prefix + name] = next(places)
        elif any(isinstance(inner, nn.ModuleList) for inner in child.modules()):
            found |= _device_map(child, f"{prefix}{name}.", device, places)
        else:
            found[prefix + name] = device
    return found
