"""A projection that is wrapped or hooked, as by LoRA or offloading, is called and not read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from ..harness.cases import main_paths
from ..harness.layer_trial import Trial, try_all
from ..harness.models import projections
from ..harness.subject import Subject
from ..harness.verdict import Failed

_CAUSE = (
    "the kernel reads a projection's .weight, so an adapter would be ignored. Read it only from a "
    "plain layer with no hooks, and call any other."
)


class _Adapter(nn.Module):
    """Shows the weight of its base layer, as PEFT's wrappers do, and computes something else."""

    def __init__(self, base_layer: nn.Module) -> None:
        super().__init__()
        self.base_layer = base_layer

    def __getattr__(self, name: str) -> Any:
        base_layer = super().__getattr__("base_layer")
        return base_layer if name == "base_layer" else getattr(base_layer, name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return -self.base_layer(x)


def _wrap(owner: nn.Module, path: str) -> None:
    owner.set_submodule(path, _Adapter(owner.get_submodule(path)))


def _hook(owner: nn.Module, path: str) -> None:
    owner.get_submodule(path).register_forward_hook(lambda module, args, output: -output)


def _replace_forward(owner: nn.Module, path: str) -> None:
    layer = owner.get_submodule(path)
    layer.forward = partial(lambda forward, x: -forward(x), layer.forward)


WAYS: dict[str, Callable[[nn.Module, str], None]] = {
    "projections wrapped": _wrap,
    "projections hooked": _hook,
    "projections with a new forward": _replace_forward,
}


def run(subject: Subject) -> str:
    cases = [
        (pair, replace(case, note=way, frozen="weights" if case.grad else None))
        for way in WAYS
        for pair, case in main_paths(subject)
        if _wrappable(pair.kernel)
    ]
    if not cases:
        return "No layer holds a projection that an adapter could wrap."
    return try_all(subject, cases, _CAUSE, _calls_them)


def _wrappable(layer: nn.Module) -> list[str]:
    """Some routers extend `nn.Linear`, but return their choices and not a projection."""
    paths = sorted(projections(layer) - {""})
    return [path for path in paths if "Router" not in type(layer.get_submodule(path)).__name__]


def _calls_them(trial: Trial) -> float:
    """Negate each projection's weights, and its output: only calling it gives the stock result."""
    # A person's own code may read a weight itself, so it gets the same changes.
    modules = [trial.kernel] if trial.setup.package.has_model else [trial.kernel, trial.stock]
    for module, path in product(modules, _wrappable(trial.kernel)):
        with torch.no_grad():
            for parameter in module.get_submodule(path).parameters():
                parameter.neg_()
        WAYS[trial.case.note](module, path)
    try:
        return trial.verify()
    except Failed as failure:
        failure.cause = _CAUSE
        raise
