"""What to time, as it was asked for: shapes, workloads and peers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..core.errors import UsageError, suggest
from ..core.project import Project
from ..plan.formats import parse_formats
from ..plan.spec import Recipe
from ..recipes.catalog import find_recipe

# The last compiles the model, which takes minutes.
MODEL_WORKLOADS = ("generate", "prefill", "decode", "train", "static")
NAMED_WORKLOADS = ("lora", "lora-decode", "autocast")  # only these need PEFT, or float32 weights
USUAL_PEERS = ("eager", "compile", "liger", "torch")
PEERS = (*USUAL_PEERS, "compile-model")

_SHAPE = re.compile(r"(\d{1,12}(?:x\d{1,12}){0,2})(\+backward)?")
_SIZE = re.compile(r"([1-9]\d{0,8})(?:x([1-9]\d{0,8}))?")
_WAYS = "Write ROWS, ROWSxWIDTH for a norm, or ROWSxHIDDENxINTERMEDIATE for an MLP"


@dataclass(frozen=True)
class Shape:
    rows: int  # 0 for those of a kernel's own example
    widths: tuple[int, ...] = ()  # empty for the model's own widths
    backward: bool = False

    def __str__(self) -> str:
        return (
            "x".join(map(str, (self.rows or "example", *self.widths))) + "+backward" * self.backward
        )

    def suits(self, recipe: Recipe | None) -> bool:
        return not self.widths or (recipe is not None and recipe.widths == len(self.widths))


# Decoding alone and in a batch, then prefill and training at 4 x 2048 tokens.
USUAL_SHAPES = (Shape(1), Shape(16), Shape(8192), Shape(8192, backward=True))
EXAMPLE_SHAPES = (Shape(0), Shape(0, backward=True))


class Workload(NamedTuple):
    """Of the whole model. A size of zero is the workload's usual one."""

    name: str
    batch: int = 0
    tokens: int = 0  # of each prompt, cache or sequence


@dataclass(frozen=True)
class Agenda:
    shapes: tuple[Shape, ...]
    workloads: tuple[Workload, ...]
    peers: frozenset[str]
    quantized: str | None = None  # the format of the whole model's weights, if it is asked for


def read_agenda(
    project: Project,
    *,
    shapes: Sequence[str] = (),
    only: Sequence[str] = (),
    peers: Sequence[str] = (),
    quantized: str | None = None,
) -> Agenda:
    asked = tuple(dict.fromkeys(map(parse_shape, _each(shapes))))
    for shape in asked:
        if not any(map(shape.suits, recipes_of(project).values())):
            kind = "norm" if len(shape.widths) == 1 else "MLP"
            raise UsageError(
                f"--shape {shape} is the shape of a {kind} kernel, and {project.name} has none.",
                f"{_WAYS}.",
            )
    formats = parse_formats(quantized or "")
    if formats[1:]:
        raise UsageError("A run times one format.", f"Start with --quantized {formats[0]}")
    known = ("layers", "model", *MODEL_WORKLOADS, *NAMED_WORKLOADS)
    parts = {_workload(text, known) for text in _split(only)}
    layers, model = Workload("layers"), Workload("model")
    if not project.has_model and (formats or parts - {layers}):
        raise UsageError(
            f"{project.name} was written with --from, so it has no model to time.",
            "Leave out --only and --quantized.",
        )
    if not parts and not asked:
        parts = {layers, model} if project.has_model else {layers}
    usual = USUAL_SHAPES if project.has_model else EXAMPLE_SHAPES
    parts |= {*map(Workload, MODEL_WORKLOADS)} if model in parts else set()
    return Agenda(
        shapes=asked or (usual if layers in parts else ()),
        workloads=tuple(sorted(parts - {layers, model}, key=lambda w: (known.index(w.name), w))),
        peers=frozenset([_known(name, PEERS, "peer") for name in _split(peers)] or USUAL_PEERS),
        quantized=formats[0] if formats else None,
    )


def recipes_of(project: Project) -> dict[str, Recipe | None]:
    """The recipe of each layer. A kernel that its owner wrote has none."""
    return {kernel.layer: find_recipe(kernel.recipe) for kernel in project.kernels}


def parse_shape(text: str) -> Shape:
    match = _SHAPE.fullmatch(_plain(text))
    sizes = [int(size) for size in match[1].split("x")] if match else [0]
    if not match or 0 in sizes:
        raise UsageError(
            f"Can't read --shape {text!r}.",
            f"{_WAYS}, each at least 1. Add +backward to time both passes: 4096x1024+backward",
        )
    return Shape(sizes[0], tuple(sizes[1:]), bool(match[2]))


def _each(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _split(texts: Sequence[str]) -> list[str]:
    return [part.strip().lower() for text in _each(texts) for part in text.split(",")]


def _known(name: str, known: Sequence[str], kind: str) -> str:
    if name not in known:
        raise UsageError(f"There is no {kind} {name!r}.", suggest(name, known))
    return name


def _workload(text: str, known: Sequence[str]) -> Workload:
    name, colon, size = (part.strip() for part in text.partition(":"))
    sizes = _SIZE.fullmatch(_plain(size))
    if _known(name, known, "workload") in ("layers", "model"):
        sizes = None
    if colon and not sizes:
        raise UsageError(
            f"Can't read --only {text!r}.",
            "After a workload, write :BATCH or :BATCHxTOKENS, as in decode:16x2048",
        )
    return Workload(name, *map(int, sizes.groups(0) if sizes else ()))


def _plain(text: str) -> str:
    return re.sub(r"\s*([x+])\s*", r"\1", text.strip().lower().replace("\u00d7", "x"))
