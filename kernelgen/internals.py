"""Every private name of Transformers that kernelgen needs. A test fails when one moves."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel, conversion_mapping
from transformers import core_model_loading as loading
from transformers.utils import output_capturing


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


def keep_own_output_recorders(model: PreTrainedModel) -> None:
    """Give `model` a private copy of its recorders, which name its patched classes."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            output_capturing._CAN_RECORD_REGISTRY[module] = copy.deepcopy(
                module._can_record_outputs
            )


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


def kernel_functions(module: Any) -> dict[str, Any]:
    """The functions that `module` lets kernels replace, by registered name."""
    return getattr(module, "_kernel_funcs", {})


def count_operations(action: Callable[[], object]) -> int:
    """The tensor operations of `action` that move data, each of which is a launch on a GPU."""
    from torch.utils._python_dispatch import TorchDispatchMode

    names = []

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if not op.is_view:
                names.append(op.__name__)
            return op(*args, **(kwargs or {}))

    with Counter():
        action()
    return sum(not name.startswith(("empty", "new_empty", "_unsafe_view")) for name in names)
