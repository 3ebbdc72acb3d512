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


def group_of(name: str) -> str:
    return next((group for group, names in GROUPS.items() if name in names), "optional")


def load(name: str) -> ModuleType:
    return import_module(f".{group_of(name)}.{name.replace('-', '_')}", __package__)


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
