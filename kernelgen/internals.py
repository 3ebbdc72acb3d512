"""Every private name of Transformers that kernelgen needs. A test fails when one moves."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedModel, conversion_mapping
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


def _subclasses(cls: type) -> Iterator[Any]:
    subclass: type
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
