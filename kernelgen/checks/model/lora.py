"""A LoRA on every projection counts in the output, trains, saves, reloads and merges."""

from functools import partial
from importlib import util
from typing import Any

import torch

from ...compare.tensors import Tensors
from ...compare.whole_model import OUTPUT, compare, gradients_in, named, with_gradients
from ...model.quiet import own_randomness
from ..harness.subject import Subject
from ..harness.training import has_backward
from ..harness.verdict import Skipped, by_stock, failing_as, summary

_CAUSE = (
    "the kernel reads `child.weight`, which leaves the adapter out. Read it only from a plain "
    "nn.Linear with no hooks, and otherwise call the child."
)


def run(subject: Subject) -> str:
    if util.find_spec("peft") is None:
        raise Skipped("It needs PEFT: pip install peft")
    import peft

    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)

    def adapt(model: Any) -> Any:
        config = peft.LoraConfig(
            r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False
        )
        with own_randomness(subject.options.seed):
            return _on_a_grid(peft.get_peft_model(model, config).eval())

    with by_stock():
        adapt(models.load_stock())
    with failing_as(_CAUSE, subject.package):
        subject.step("Saving an adapter, reloading it and merging it")
        adapted = adapt(models.load())
        saved = models.save(adapted, save_embedding_layers=False)
        reloaded = peft.PeftModel.from_pretrained(_on_a_grid(models.load()), saved)
        merged = models.load_stock(models.save(reloaded.merge_and_unload()))

        shares = []
        for batch, tokens in ((2, 5), (1, 1)):
            subject.step(f"{batch}x{tokens} tokens, float32, against the merged stock model")
            shares.append(compare(adapted, merged, models.inputs(batch, tokens)))
        if backward := has_backward(subject):
            subject.step("The adapter's gradients for 2x5 tokens, float32")
            expected = partial(_adapter_gradients, subject, adapted)
            model = adapted.get_base_model()
            shares.append(compare(model, merged, models.inputs(2, 5), with_gradients, expected))
    what = "The output and the adapter's gradients match" if backward else "The output matches"
    return subject.proved(summary(f"{what} the stock model with the adapter merged", *shares))


@torch.no_grad()
def _on_a_grid(model: Any) -> Any:
    """With such weights merging rounds nothing, so the merged model is an exact oracle."""
    for parameter in model.parameters():
        parameter.copy_((parameter * 1024).round() / 1024)
    return model


@torch.no_grad()
def _adapter_gradients(subject: Subject, adapted: Any, results: Tensors) -> Tensors:
    """By the chain rule, from the gradient of each merged weight, `W + scaling * B A`."""
    of_weights, found = subject.models.translate(gradients_in(results)), {}
    for path, layer in adapted.get_base_model().named_modules():
        if hasattr(layer, "lora_A") and f"{path}.weight" in of_weights:
            gradient = of_weights[f"{path}.weight"] * layer.scaling["default"]
            gradient = gradient.T if layer.fan_in_fan_out else gradient
            a, b = (part["default"].weight.to(gradient) for part in (layer.lora_A, layer.lora_B))
            found[f"{path}.lora_A.default.weight"] = b.T @ gradient
            found[f"{path}.lora_B.default.weight"] = gradient @ a.T
    return named(results[OUTPUT], found)
