"""Liger as a peer: applied to one model, with its global patches on only while that model runs."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module, util
from types import ModuleType
from typing import Any

from torch import nn

from ..core.errors import one_line

Patches = Mapping[tuple[ModuleType, str], Any]


@dataclass(frozen=True)
class Liger:
    model: nn.Module
    patches: Patches = field(default_factory=dict)
    failure: str = ""

    @contextmanager
    def active(self) -> Iterator[None]:
        if self.failure:
            raise RuntimeError(self.failure)
        with ExitStack() as undo:
            for (module, name), value in self.patches.items():
                undo.callback(setattr, module, name, getattr(module, name))
                setattr(module, name, value)
            yield


def liger_installed() -> bool:
    return util.find_spec("liger_kernel") is not None


def apply_liger(model: nn.Module) -> Liger | None:
    """Liger at its defaults, which include its fused loss. None if it doesn't know this model."""
    try:
        patching = import_module("liger_kernel.transformers.monkey_patch")
        apply = patching.MODEL_TYPE_TO_APPLY_LIGER_FN.get(model.config.model_type)
        if apply is None:
            return None
        return Liger(model, take_back_patches(lambda: apply(model=model)))
    except Exception as error:  # it reaches deep into Transformers, and may be for another version
        return Liger(model, failure=f"Liger can't patch this model ({one_line(error)})")


def take_back_patches(patch: Callable[[], object]) -> Patches:
    """Run `patch`, then undo and return what it rebinds in modelling code and in `torch.nn`."""
    modelling = [
        module
        for name, module in list(sys.modules.items())
        if name.startswith("transformers.models.") and ".modeling_" in name
    ]
    before = {module: dict(vars(module)) for module in (nn, nn.functional, *modelling)}
    patches = {}
    try:
        patch()
    finally:
        for module, names in before.items():
            for name, value in names.items():
                if vars(module).get(name) is not value:
                    patches[module, name] = getattr(module, name)
                    setattr(module, name, value)
    return patches
