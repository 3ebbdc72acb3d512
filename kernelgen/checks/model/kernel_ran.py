"""The model calls each layer, and each layer that has device code launches it."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from kernels import Mode

from ...compare.sites import layout_of
from ...compare.tensors import cast, dtype_name
from ...compare.whole_model import without_cache
from ...core.card import Use
from ...core.commands import command
from ..harness.launched import launched_by
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped, StockFailed, by_stock, fail_on, some


def run(subject: Subject) -> str:
    subject.models.kernel  # noqa: B018  (its failure is the better message)
    model = subject.models.load(mode=Mode.INFERENCE)  # as a stock KernelConfig registers it
    fail_on(
        [f"The model never calls {use.layer}." for use in _uncalled(subject, model)],
        _why_uncalled(subject),
    )
    if not subject.replacements:
        raise Skipped("The package has only a loss, which `loss` checks.")
    if reason := subject.why_kernels_cant_run():
        raise Skipped(f"Every layer is called, but {reason}")
    with_code = [use for use in subject.replacements if subject.device_code[use]]
    if not with_code:
        return "Every layer is called. Each is plain PyTorch, with no device code to launch."

    launched = _require_launches(subject, model, with_code)
    # With no Layout, stock Transformers runs no kernel in train(): `caveats` covers that.
    layers = {use: subject.layers[use] for use in with_code if layout_of(subject.layers[use])}
    trainable = [use for use, cls in layers.items() if getattr(cls, "has_backward", True)]
    if trainable and _stock_trains(subject):
        launched |= _require_launches(subject, model.train(), trainable)
    return f"Launched {some(sorted(launched))}."


def _why_uncalled(subject: Subject) -> str:
    project = subject.package.project
    if project and any("own code that this package" in text for _, text in subject.warnings()):
        update = command("update", project.root, *subject.source.options)
        return f"the model's own code has changed. Write the kernels again: {update}"
    return "its key matches no module that this model runs."


def _stock_trains(subject: Subject) -> bool:
    """Some models want more inputs in `train()`. The `train` check reports that as not proven."""
    try:
        with by_stock():
            _forward(subject, copy.deepcopy(subject.models.stock).train(), (1, 2), torch.float32)
    except StockFailed:
        return False
    return True


def _uncalled(subject: Subject, model: Any) -> list[Use]:
    called = set()
    subject.step("A forward pass")
    with ExitStack() as hooks:
        for site in subject.models.sites(model):
            note = partial(lambda use, *_: called.add(use), site.use)
            hooks.enter_context(site.module.register_forward_pre_hook(note))
        _forward(subject, model, (1, 2), torch.float32)
    return [use for use in subject.replacements if use not in called]


def _require_launches(subject: Subject, model: Any, uses: Sequence[Use]) -> set[str]:
    """A layer may keep its kernel for some sizes or dtypes, so try until each has launched one."""
    mode, launched, waiting = "train()" if model.training else "eval()", set[str](), list(uses)
    for dtype in (torch.float32, subject.half):
        for size in ((1, 2), (1, 1)):
            if not waiting:
                return launched
            subject.step(f"{mode}, {size[0]}x{size[1]} tokens, {dtype_name(dtype)}")
            launched |= launched_by(subject, partial(_forward, subject, model, size, dtype))
            waiting = [u for u in uses if not subject.device_code[u].is_among(launched)]
    if not waiting:
        return launched
    subject.step("")
    what = f"{waiting[0].layer} has device code, and launches none of it in {mode}."
    if not subject.gpu and not subject.package.generated:
        raise Skipped(f"{what} It may keep that for GPU tensors.")
    if model.training:
        raise Failed(what, "train() runs the Layout's own `forward`, which must launch it too.")
    raise Failed(
        what,
        "a condition always takes the fall-back. Under TRITON_INTERPRET=1, a CPU tensor must go "
        "to the kernel.",
    )


def _forward(subject: Subject, model: Any, size: tuple[int, int], dtype: torch.dtype) -> None:
    inputs = {name: cast(tensor, dtype) for name, tensor in subject.models.inputs(*size).items()}
    with torch.set_grad_enabled(model.training):
        model.to(dtype)(**inputs, **without_cache(model))
