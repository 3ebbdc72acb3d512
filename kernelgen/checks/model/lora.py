"""A LoRA on every projection counts in the output, trains, saves, reloads and merges."""

import re
from collections.abc import Callable
from functools import partial
from importlib import util
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...compare.tensors import Tensors
from ...compare.whole_model import OUTPUT, compare, gradients_in, named, translate, with_gradients
from ...model.quiet import own_randomness
from ..harness.subject import Subject
from ..harness.training import has_backward
from ..harness.verdict import Failed, Skipped, failing_as, some, summary

_CAUSE = (
    "the kernel reads `child.weight`, which leaves the adapter out. Read it only from a plain "
    "nn.Linear with no hooks, and otherwise call the child."
)
_RENAMED = "a rule of conversion_mapping also renames the adapter's weights."
Load = Callable[[], Any]


def run(subject: Subject) -> str:
    if util.find_spec("peft") is None:
        raise Skipped("It needs PEFT: pip install peft")
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    try:
        detail = _against_merged(subject, models.load)
    except Failed:
        if _fails(_against_merged, subject, models.load_stock):
            raise Skipped("The stock model with a LoRA differs from its saved merge too.") from None
        raise
    try:
        _reload(subject, models.load)
    except Failed:
        if not _fails(_reload, subject, models.load_stock):
            raise
    return subject.proved(detail)


def _fails(trial: Callable[[Subject, Load], object], subject: Subject, load: Load) -> bool:
    try:
        trial(subject, load)
    except Failed:
        return True
    return False


def _against_merged(subject: Subject, load: Load) -> str:
    models = subject.models
    with failing_as(_CAUSE, subject.package):
        subject.step("Adding an adapter, and merging it")
        model = _adapted(subject, load()).get_base_model()
        merged = models.load_stock(models.save(_adapted(subject, load()).merge_and_unload()))
        shares = []
        for batch, tokens in ((2, 5), (1, 1)):
            subject.step(f"{batch}x{tokens} tokens, float32, against the merged stock model")
            shares.append(compare(model, merged, models.inputs(batch, tokens)))
        if backward := has_backward(subject):
            subject.step("The adapter's gradients for 2x5 tokens, float32")
            expected = partial(_adapter_gradients, subject, model)
            shares.append(compare(model, merged, models.inputs(2, 5), with_gradients, expected))
    what = "The output and the adapter's gradients match" if backward else "The output matches"
    return summary(f"{what} the stock model with the adapter merged", *shares)


def _reload(subject: Subject, load: Load) -> None:
    import peft

    with failing_as(_RENAMED, subject.package):
        subject.step("Saving an adapter, and loading it")
        adapted = _adapted(subject, load())
        saved = subject.models.save(adapted, save_embedding_layers=False)
        found = peft.PeftModel.from_pretrained(load(), saved).state_dict()
        factors = {name: t for name, t in adapted.state_dict().items() if ".lora_" in name}
        if lost := [name for name in factors if not torch.equal(found[name], factors[name])]:
            raise Failed(f"The saved adapter comes back without {some(lost)}.")


@torch.no_grad()
def _adapted(subject: Subject, model: Any) -> Any:
    """Its weights lie on a grid. Merging them rounds nothing, which makes an exact oracle."""
    import peft

    paths = _targets(model)
    if not paths:
        raise Skipped("The model has no plain linear layer for a LoRA.")
    targets = "|".join(map(re.escape, paths))
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False)
    with own_randomness(subject.options.seed):
        adapted = peft.get_peft_model(model, config).eval()
    for path in paths:
        for parameter in model.get_submodule(path).parameters():
            parameter.copy_((parameter * 1024).round() / 1024)
    return adapted


def _targets(model: Any) -> list[str]:
    """PEFT breaks a router that extends `nn.Linear`, and refuses a Mamba mixer's last layer."""
    mixers = [module for module in model.modules() if hasattr(module, "A_log")]
    left_out = {model.get_output_embeddings(), *(getattr(m, "out_proj", None) for m in mixers)}
    layers = {path: m for path, m in model.named_modules() if type(m) in (nn.Linear, Conv1D)}
    return [path for path, layer in layers.items() if layer not in left_out]


@torch.no_grad()
def _adapter_gradients(subject: Subject, model: Any, results: Tensors) -> Tensors:
    """By the chain rule, from the gradient of each merged weight, `W + scaling * B A`."""
    of_weights, found = translate(model, subject.models.stock, gradients_in(results)), {}
    for path, layer in model.named_modules():
        if hasattr(layer, "lora_A") and f"{path}.weight" in of_weights:
            gradient = of_weights[f"{path}.weight"] * layer.scaling["default"]
            gradient = gradient.T if layer.fan_in_fan_out else gradient
            a, b = (part["default"].weight.to(gradient) for part in (layer.lora_A, layer.lora_B))
            found[f"{path}.lora_A.default.weight"] = b.T @ gradient
            found[f"{path}.lora_B.default.weight"] = gradient @ a.T
    return named(results[OUTPUT], found)
