"""The last step of `from_pretrained`, which hands the loaded model to the loader."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from .layout_base import LayoutBase
from .switch import add_switch, layer_names


def expect_arrival(model: Any, layers: ModuleType, fits: bool) -> None:
    """Take the model's first `set_use_kernels`. Several packages may be waiting for it.

    Unless the package `fits` the model's code, its kernels leave the mapping.
    """

    def arrive(model: Any, loading: Any) -> None:
        _require_moved_weights(model, loading.missing_keys, loading.unexpected_keys)
        mapping = model.kernel_config.kernel_mapping
        for name, (target, _) in [] if fits else [*mapping.items()]:
            if target.rpartition(":")[2] in vars(layers):
                del mapping[name]
        for name in {*mapping} - layer_names(model):  # a bare backbone has no head, so no loss
            if getattr(vars(layers).get(f"{name}Layout"), "adds_loss", False):
                del mapping[name]

    def set_use_kernels(use_kernels: bool, _: Any, *args: Any, **kwargs: Any) -> None:
        del model.set_use_kernels
        config, loading = model.kernel_config, sys._getframe(1).f_locals["loading_info"]
        config.registered_layer_names = {}
        for arriving, _ in packages:
            arriving(model, loading)
        config.sanitize_kernel_mapping(model)
        config.create_compatible_mapping(model)
        for _, adding in packages:
            adding(model)
        model.set_use_kernels(use_kernels, None, *args, **kwargs)

    packages = [*getattr(model.set_use_kernels, "packages", ()), (arrive, add_switch)]
    vars(set_use_kernels)["packages"] = packages
    model.set_use_kernels = set_use_kernels


def _require_moved_weights(model: Any, missing: Iterable[str], unused: Iterable[str]) -> None:
    """Transformers fills a new weight by its module's class, and reverses only rules that ran."""
    layouts = {path: m for path, m in model.named_modules() if isinstance(m, LayoutBase)}
    rules = [rule for m in layouts.values() for rule in getattr(m, "conversion_mapping", ())]
    targets = tuple({rule.target_patterns[0] for rule in rules})
    for key in sorted(missing):
        owner = layouts.get(key.rpartition(".")[0])
        is_moved = key.endswith(targets) or type(owner).__base__ is LayoutBase
        # If the checkpoint has something left over beside it, a rule is at fault.
        layer = key.rsplit(".", 3)[0]
        if is_moved and not any(other.startswith(layer) for other in unused):
            raise ValueError(
                f"The checkpoint has no weight for {key}, which belongs to a kernel. It could "
                "start at another value than in the stock model, and be saved under another name. "
                "Load and save the model once without kernels, and use that copy."
            )
