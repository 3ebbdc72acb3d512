"""Which checks there are. `layer/cuda_graph.py` is the check `cuda-graph`, and defines `run`."""

import pkgutil
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ..core.errors import UsageError, suggest

# In the order that they run: a check that explains a fault comes before those that trip on it.
GROUPS = {
    "package": (
        "metadata",
        "digest",
        "imports",
        "python39",
        "namespace",
        "standalone",
        "rules",
        "card",
    ),
    "model": (
        "mapping",
        "weights",
        "kernel-ran",
        "logits",
        "decode",
        "generate",
        "train",
        "loss",
        "lora",
        "quantized",
        "sharded",
        "reload",
        "kernelize",
        "save",
        "caveats",
        "real-weights",
    ),
    "layer": (
        "forward",
        "backward",
        "float16",
        "bfloat16",
        "coverage",
        "sizes",
        "widths",
        "loss-sizes",
        "strides",
        "values",
        "routing",
        "inputs",
        "repeat",
        "wrapped",
        "launches",
        "compile",
        "cuda-graph",
        "streams",
        "large",
        "gpu-targets",
    ),
}
# It works in another process. Its `start` runs with the named group, and its `run` last.
STARTED_WITH = {"standalone": "model"}
# It has a worker of its own, since Triton can't compile in a process where it interprets.
COMPILING = "gpu-targets"
# Every file in optional/ is a check that runs only when it is asked for.
OPTIONAL = tuple(
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules([str(Path(__file__).with_name("optional"))])
)
DEFAULT = tuple(name for names in GROUPS.values() for name in names)


# For a package that `--from` wrote, a file in original/ takes the place of the check of its name.
FOR_ORIGINALS = ("card", "mapping", "kernel-ran", "train", "sizes", "widths")
NEED_A_MODEL = {*GROUPS["model"], "loss-sizes", "routing", "large", *OPTIONAL} - {*FOR_ORIGINALS}


def group_of(name: str) -> str:
    return next((group for group, names in GROUPS.items() if name in names), "optional")


def load(name: str, has_model: bool = True) -> ModuleType:
    folder = "original" if name in FOR_ORIGINALS and not has_model else group_of(name)
    return import_module(f".{folder}.{name.replace('-', '_')}", __package__)


def without_a_model(names: Sequence[str], *typed: Sequence[str]) -> tuple[str, ...]:
    """Those that need a model are left out, unless they were asked for by name."""
    asked = {word for words in typed for word in _words(words)}
    return tuple(name for name in names if name in asked or name not in NEED_A_MODEL)


def select(only: Sequence[str] = (), with_: Sequence[str] = ()) -> tuple[str, ...]:
    """The checks meant by these names of checks and groups, in running order."""
    known = {name: (name,) for name in DEFAULT + OPTIONAL} | GROUPS
    wanted: set[str] = set()
    for word in (_words(only) or list(GROUPS)) + _words(with_):
        if word not in known:
            raise UsageError(f"There is no check {word!r}.", suggest(word, known))
        wanted.update(known[word])
    return tuple(name for name in DEFAULT + OPTIONAL if name in wanted)


def _words(typed: Sequence[str]) -> list[str]:
    text = typed if isinstance(typed, str) else ",".join(typed)
    return text.lower().replace("_", "-").replace(",", " ").split()
