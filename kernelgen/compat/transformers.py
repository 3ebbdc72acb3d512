"""The private names of Transformers."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, conversion_mapping
from transformers import core_model_loading as loading
from transformers.generation.utils import DeferredStopCheck
from transformers.monkey_patching import get_patch_mapping
from transformers.utils import import_utils, output_capturing


@contextmanager
def conversion_rules_restored() -> Iterator[None]:
    """Forget the checkpoint conversion rules that are registered inside the block."""
    conversion_mapping.get_checkpoint_conversion_mapping("legacy")  # fills the cache
    rules = conversion_mapping._checkpoint_conversion_mapping_cache
    by_user = conversion_mapping.USER_REGISTERED_MAPPINGS
    saved_rules, saved_by_user = dict(rules), set(by_user)
    try:
        yield
    finally:
        rules.clear()
        rules.update(saved_rules)
        by_user.intersection_update(saved_by_user)


@contextmanager
def output_recorders_restored() -> Iterator[None]:
    """Undo what patching does to the class-level tables behind `output_hidden_states`."""
    tables = [vars(cls).get("_can_record_outputs") for cls in _subclasses(PreTrainedModel)]
    saved = [(table, copy.deepcopy(table)) for table in tables if isinstance(table, dict)]
    try:
        yield
    finally:
        for table, before in saved:
            table.update(before)


@contextmanager
def quick_patching() -> Iterator[None]:
    """Speed up `apply_patches`. It calls `dir` on Transformers' modules, which is quadratic."""

    def names(module: Any) -> list[str]:
        return list({*ModuleType.__dir__(module), *module.__all__})

    with patch.object(import_utils._LazyModule, "__dir__", names):
        yield


def hook_patched_outputs(model: PreTrainedModel) -> None:
    """Install the hooks behind `output_hidden_states` now, if they can't be installed later.

    Call it while the classes are patched. Afterwards the tables name the stock classes again, and
    would miss a Layout that doesn't extend one.
    """
    unrelated = [
        cls
        for cls in get_patch_mapping().values()
        if not any(base.__module__.startswith("transformers.") for base in cls.__mro__[1:])
    ]
    for part in model.modules():
        table = getattr(part, "_can_record_outputs", None) or {}
        entries = [e for v in table.values() for e in (v if isinstance(v, list) else [v])]
        if any(getattr(entry, "target_class", entry) in unrelated for entry in entries):
            output_capturing.maybe_install_capturing_hooks(part)


def let_kernels_take_experts(model: Any) -> None:
    """Checks load eager experts, which run in float64. A kernel stands in for the default alone."""
    for module in model.modules():
        if hasattr(module, "kernel_gate"):
            module.config._experts_implementation = "auto"


def use_traceable_experts(layer: Any) -> None:
    """Switch any experts inside `layer` from the eager loop, which can't be compiled."""
    for module in layer.modules():
        if getattr(getattr(module, "config", None), "_experts_implementation", None) == "eager":
            module.config._experts_implementation = "batched_mm"


def as_expert_parallel(experts: Any) -> Any:
    """A copy that takes an index past its last expert for a slot on another rank."""
    local = copy.deepcopy(experts)
    local._is_expert_parallel, local.config._experts_implementation = True, "batched_mm"
    let_kernels_take_experts(local)
    return local


def as_saved(model: PreTrainedModel, tensors: dict[str, Any]) -> dict[str, Any]:
    """Tensors under `model`'s parameter names, as `save_pretrained` would write them."""
    return loading.revert_weight_conversion(model, tensors)


def as_loaded(model: PreTrainedModel, tensors: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's tensors, put through the rules that `model` was loaded with."""
    rules = model._weight_conversions
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    own, loaded, pending = model.state_dict(), {}, {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        prefix = model.base_model_prefix
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if name not in own and key in own:
            loaded[key] = tensors[key]
        elif pattern is None:
            loaded[name] = tensors[key]
        else:
            if name not in pending:
                pending[name] = copy.deepcopy(by_pattern[pattern])
            pending[name].add_tensor(name, key, pattern, tensors[key])
    for name, rule in pending.items():
        for target, value in rule.convert(name, model=model, config=model.config).items():
            loaded[target] = value[0] if isinstance(value, list) else value
    return loaded


def unsplit_class_names(model: PreTrainedModel) -> set[str]:
    """The classes that `device_map` keeps on one device."""
    return set(model._no_split_modules or ())


def _subclasses(cls: type) -> Iterator[Any]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@contextmanager
def deferring_stop_checks() -> Iterator[None]:
    """On a CPU, `generate` reads its stop flag a step late wherever it would on a GPU."""
    is_supported = DeferredStopCheck.is_supported
    event = SimpleNamespace(record=lambda: None, synchronize=lambda: None)

    def as_on_a_gpu(_: torch.device, *args: Any, **kwargs: Any) -> bool:
        return is_supported(torch.device("cuda"), *args, **kwargs)

    with (
        patch.object(DeferredStopCheck, "is_supported", staticmethod(as_on_a_gpu)),
        patch.object(torch, "Event", lambda **_: event),
    ):
        yield
