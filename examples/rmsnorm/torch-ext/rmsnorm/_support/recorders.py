"""Making `output_hidden_states` and `output_attentions` find a Layout of an unrelated class."""

import copy
from typing import Any

from .holders import is_model


def hook_outputs(model: Any, patches: dict[str, type]) -> None:
    """Transformers finds modules by their class, so one that extends the stock class needs nothing.

    For any other, the hooks are installed now, while its class stands in the shared tables.
    """
    from transformers import monkey_patching
    from transformers.utils.output_capturing import maybe_install_capturing_hooks

    unrelated = {
        key: cls
        for key, cls in patches.items()
        if not any(base.__module__.startswith("transformers") for base in cls.__mro__[1:])
    }
    for part in filter(is_model, model.modules()) if unrelated else ():
        table = part._can_record_outputs or {}
        before = copy.deepcopy(table)
        for output, entry in before.items():
            recorders = entry if isinstance(entry, list) else [entry]
            moved = [_moved(recorder, unrelated, monkey_patching) for recorder in recorders]
            table[output] = moved if moved != recorders else entry
        try:
            if table != before:
                maybe_install_capturing_hooks(part)
        finally:
            table.update(before)


def _moved(recorder: Any, patches: dict[str, type], patching: Any) -> Any:
    target = getattr(recorder, "target_class", recorder)
    layout = isinstance(target, type) and patching._find_replacement_class(target.__name__, patches)
    if layout and target is not recorder:
        recorder = copy.copy(recorder)
        recorder.target_class = layout
        return recorder
    return layout or recorder
