"""The `kernels` library's own `kernelize` takes each layer under the card's key."""

import copy
from typing import Any

import torch
from kernels import LocalLayerRepository, Mode, kernelize, use_kernel_mapping

from ...compare.module import compare_modules
from ...core.card import Use
from ...loading.patching import registered
from ..harness.examples import ExampleSubject
from ..harness.verdict import Failed, failing_as, summary

_CAUSE = "the layer's `forward` takes other arguments than the class's, or it has another member."


def run(subject: ExampleSubject) -> str:
    uses = [use for use, found in subject.originals.items() if not found.example.is_function]
    if not uses:
        return "The package has only functions, which need no mapping."
    shares = []
    for use in uses:
        stock = subject.example(use)
        if use.key != type(stock.module).__name__:
            raise Failed(
                f"The card maps {use.key}, and the class is {type(stock.module).__name__}.",
                "an edit of the snippet in the card.",
            )
        subject.step(f"{use.layer}, through kernels.kernelize")
        with failing_as(_CAUSE, subject.package):
            kernel = _kernelized(subject, use, copy.deepcopy(stock.module))
        shares.append(compare_modules(kernel, stock, train=False))
    return subject.proved(summary("The loader takes each layer, and its results match", *shares))


def _kernelized(subject: ExampleSubject, use: Use, module: Any) -> Any:
    key, root = str(use.key), subject.loadable.root
    mode = Mode.TRAINING if getattr(subject.layers[use], "has_backward", True) else Mode.INFERENCE
    layer = LocalLayerRepository(root, layer_name=use.layer)
    mapping: Any = {key: dict.fromkeys(("cpu", "cuda", "rocm"), layer)}
    with registered(type(module), key), use_kernel_mapping(mapping, inherit_mapping=False):
        return kernelize(module, mode=mode, device=torch.device(subject.device))
