"""Limits on a model's config. They are above any real model's, and stop one that would hang."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from ..core.errors import UsageError

MAX_BYTES = 32 * 2**20
MAX_NESTING = 32
MAX_MODULES = 400_000
# Transformers builds a Python object for each of these, even on the meta device.
_MAX_COUNTS = {
    "layers": (r"(layers?|depths?|blocks|stages|hidden_groups|group_num)(_per_\w+)?", 1024),
    "repeats": (
        r"levels|convs|repeats|flows|networks|cycles|passes|per_block|num_inputs|attention_types",
        1024,
    ),
    "experts": (r"experts", 2**15),
    "codebooks": (r"codebooks|quantizers|code_groups", 1024),
    "labels": (r"labels|classes", 2**18),
}
_LISTS_LAYERS = re.compile(r"(layers?|block)_(block_)?types?$|pattern$")
# Other lists with such names hold the indices of layers.
_COUNTS_BY_STAGE = re.compile(r"depths?$|^(num_)?(blocks|layers_per_block|block_repeats)$")
_IS_A_WIDTH = re.compile(r"size|dim|width")  # such as vocab_size_per_layer
_FIX = "If the config is really meant that way, kernelgen can't work on this model."


def require_small_file(name: object, size: int) -> None:
    if size > MAX_BYTES:
        raise UsageError(
            f"{name} has {size / 2**20:.0f} MiB, and a config may have {MAX_BYTES // 2**20}.",
            "Name the model's config.json.",
        )


def too_deep(name: object) -> UsageError:
    return UsageError(f"The config of {name} is nested more than {MAX_NESTING} levels deep.", _FIX)


def require_within_limits(
    name: str, value: Any, key: str = "", depth: int = 0, counted: bool = True
) -> None:
    if depth > MAX_NESTING:
        raise too_deep(name)
    if isinstance(value, dict):
        counted &= key not in ("quantization_config", "label2id")  # whose keys are the user's text
        for inner, item in value.items():
            require_within_limits(name, item, str(inner), depth + 1, counted)
    elif isinstance(value, list):
        for item in value:
            require_within_limits(name, item, key, depth + 1, counted)
    if not counted:
        return
    if isinstance(value, list | str) and _LISTS_LAYERS.search(key):
        _require_at_most(name, key, len(value), "layers")
    elif isinstance(value, list) and _COUNTS_BY_STAGE.search(key):
        _require_at_most(name, key, sum(item for item in value if type(item) is int), "layers")
    elif isinstance(value, int | float) and value > 1024 and (what := _counted_by(key)):
        _require_at_most(name, key, value, what)


def _counted_by(key: str) -> str | None:
    kinds = (what for what, (end, _) in _MAX_COUNTS.items() if re.search(rf"(^|_)({end})$", key))
    return None if _IS_A_WIDTH.search(key) else next(kinds, None)


def module_counter(name: str) -> Callable[..., None]:
    """A hook that limits the total of modules: counts within their own limits can multiply."""
    made = itertools.count(1)

    def count(*_: object) -> None:
        if next(made) > MAX_MODULES:
            raise UsageError(f"The config of {name} makes over {MAX_MODULES:,} modules.", _FIX)

    return count


def _require_at_most(name: str, key: str, count: float, what: str) -> None:
    if count > (most := _MAX_COUNTS[what][1]):
        raise UsageError(
            f"The config of {name} asks for {count:,} {what} ({key}), and the limit is {most:,}.",
            _FIX,
        )
