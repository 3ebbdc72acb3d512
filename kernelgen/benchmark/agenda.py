"""What to time, as it was asked for: shapes, workloads and peers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.errors import UsageError, suggest
from ..core.project import Project
from ..plan.spec import Recipe
from ..recipes.catalog import find_recipe

EAGER_WORKLOADS = ("generate", "prefill", "decode", "train")
MODEL_WORKLOADS = (*EAGER_WORKLOADS, "static")  # the last compiles the model, which takes minutes
NAMED_WORKLOADS = ("lora", "lora-decode", "autocast")  # only these need PEFT, or float32 weights
USUAL_PEERS = ("eager", "compile", "liger", "torch")
PEERS = (*USUAL_PEERS, "compile-model")

_SHAPE = re.compile(r"(\d{1,12}(?:x\d{1,12}){0,2})(\+backward)?")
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


@dataclass(frozen=True)
class Agenda:
    shapes: tuple[Shape, ...]
    workloads: tuple[str, ...]  # of the whole model
    peers: frozenset[str]


def read_agenda(
    project: Project,
    *,
    shapes: Sequence[str] = (),
    only: Sequence[str] = (),
    peers: Sequence[str] = (),
) -> Agenda:
    asked = tuple(dict.fromkeys(map(parse_shape, _each(shapes))))
    for shape in asked:
        if not any(map(shape.suits, recipes_of(project).values())):
            kind = "norm" if len(shape.widths) == 1 else "MLP"
            raise UsageError(
                f"--shape {shape} is the shape of a {kind} kernel, and {project.name} has none.",
                f"{_WAYS}.",
            )
    workloads = (*MODEL_WORKLOADS, *NAMED_WORKLOADS)
    parts = _names(only, ("layers", "model", *workloads), "workload")
    if not project.has_model and parts - {"layers"}:
        raise UsageError(
            f"{project.name} was written with --from, so it has no model to time.",
            "Leave out --only.",
        )
    if not parts and not asked:
        parts = {"layers", "model"} if project.has_model else {"layers"}
    usual = USUAL_SHAPES if project.has_model else EXAMPLE_SHAPES
    parts |= {*MODEL_WORKLOADS} if "model" in parts else set()
    return Agenda(
        shapes=asked or (usual if "layers" in parts else ()),
        workloads=tuple(name for name in workloads if name in parts),
        peers=frozenset(_names(peers, PEERS, "peer") or USUAL_PEERS),
    )


def recipes_of(project: Project) -> dict[str, Recipe | None]:
    """The recipe of each layer. A kernel that its owner wrote has none."""
    return {kernel.layer: find_recipe(kernel.recipe) for kernel in project.kernels}


def parse_shape(text: str) -> Shape:
    plain = re.sub(r"\s*([x+])\s*", r"\1", text.strip().lower().replace("\u00d7", "x"))
    match = _SHAPE.fullmatch(plain)
    sizes = [int(size) for size in match[1].split("x")] if match else [0]
    if not match or 0 in sizes:
        raise UsageError(
            f"Can't read --shape {text!r}.",
            f"{_WAYS}, each at least 1. Add +backward to time both passes: 4096x1024+backward",
        )
    return Shape(sizes[0], tuple(sizes[1:]), bool(match[2]))


def _each(texts: Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _names(texts: Sequence[str], known: Sequence[str], kind: str) -> set[str]:
    names = [name.strip().lower() for text in _each(texts) for name in text.split(",")]
    for name in names:
        if name not in known:
            raise UsageError(f"There is no {kind} {name!r}.", suggest(name, known))
    return set(names)
