"""What kernelgen 0.1.0 wrote. Format 1 records neither those files nor the requests behind them.

Its `layers.py` depends on the model, so only its own planner can write it again. That planner and
its templates are in `kernelgen-0.1.0.tar.gz`, which `scripts/freeze_format1.sh` takes from git.
"""

import atexit
import functools
import itertools
import re
import shutil
import sys
import tarfile
import tempfile
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from ..core.card import Use, read_uses
from ..core.errors import Refused
from ..core.files import Files, decoded
from ..core.project import MANIFEST, KernelEntry, Project
from ..model import ModelSource
from ..render import Settings
from ..render.markdown import unescaped
from .likeness import best, classes_of, likeness
from .requests import siblings

ARCHIVE = Path(__file__).with_name("kernelgen-0.1.0.tar.gz")
_ALIAS = "kernelgen_0_1_0"


@dataclass(frozen=True)
class Recovered:
    base: Files
    settings: Settings
    kernels: tuple[KernelEntry, ...]  # the project's, each with its request


def recover(project: Project, files: Files, source: ModelSource) -> Recovered:
    """Try each request that could have led to `files`, and keep the one that comes closest."""
    card = decoded(files["CARD.md"], project.card)
    settings = replace(Settings.of(project), **_description_and_author(card))
    layers = decoded(files.get(f"{settings.package}/layers.py", b""), project.sources / "layers.py")
    model = (source.name, source.config, source.model_class, source.auto_class, None)
    facts = _old("plan.facts").Facts(_old("model").ModelSource(*model))
    recipes = {recipe.name: recipe for recipe in _old("plan.catalog").recipes()}

    render = _old("render")
    base = dict(render.render_tree(render.Settings(**settings.text), None, False))
    kernels, uses = [], ()
    for entry, use in _with_uses(project.kernels, read_uses(card)):
        if use is None or entry.recipe not in recipes:  # its owner has removed it, or wrote it
            kernels.append(entry)
            continue
        theirs = classes_of(use.layer, layers)
        found = best(_attempts(recipes[entry.recipe], entry, use, theirs, facts, settings.module))
        if found is None:
            raise Refused(
                f"Can't work out what kernelgen 0.1.0 wrote for {entry.layer}.",
                "Run the update with the Transformers that the project was written with.",
            )
        request, spec = found
        uses = _old("plan.conflicts").with_use(facts, uses, spec.use)
        base |= render.add_kernel(base, spec, uses, source.auto_class)
        kernels.append(replace(entry, request=request))
    del base[MANIFEST]
    return Recovered(base, settings, tuple(kernels))


def _with_uses(
    kernels: Sequence[KernelEntry], uses: Sequence[Use]
) -> Iterator[tuple[KernelEntry, Use | None]]:
    """Pair by name. One of each left over means that the owner renamed that class."""
    by_layer = {use.layer: use for use in uses}
    listed = {entry.layer for entry in kernels}
    renamed = [use for use in uses if use.layer not in listed]
    spare = renamed[0] if len(renamed) == len(listed - by_layer.keys()) == 1 else None
    return ((entry, by_layer.get(entry.layer, spare)) for entry in kernels)


def _attempts(
    recipe: Any, entry: KernelEntry, use: Use, theirs: str, facts: Any, module: str
) -> Iterator[tuple[float, tuple[dict[str, Any], Any]]]:
    for request in _possible_requests(recipe, entry, use, theirs, facts):
        values = dict(request)
        try:
            if "chain" in values:
                values["chain"] = _old("plan.chain").find_chain(facts, *siblings(values["chain"]))
            for rank, spec in enumerate(recipe.plan(facts, _old("plan.spec").Request(**values))):
                spec = replace(spec, use=replace(spec.use, layer=entry.layer))
                ours = _old("render.kernel")._render(spec, "layers", module)
                # Of two requests that give the same code, the one that proposes it first is meant.
                score = likeness(classes_of(entry.layer, ours), theirs) - rank * 1e-6
                yield score, (request, spec)
        except _old("errors").UsageError:
            continue


def _possible_requests(
    recipe: Any, entry: KernelEntry, use: Use, theirs: str, facts: Any
) -> Iterator[dict[str, Any]]:
    """The likeliest first."""
    targets: list[dict[str, Any]] = [{}]
    if not isinstance(use.key, str):
        targets = [{"name": entry.layer, "chain": tuple(path for _, path in use.key)}]
    elif recipe.name != "rope":
        paths = _old("plan.conflicts").replaced_paths(facts, use)
        names = [c.__name__ for c, its in facts.paths_by_class.items() if paths.intersection(its)]
        targets = [{"replaces": name} for name in names]
    if recipe.name == "custom":
        named = [{"name": entry.layer, **target} for target in targets]
        targets = [*({**target, **_moves(theirs)} for target in named), *named]
    if (recipe.command == "fuse") == isinstance(use.key, str):
        return
    flags: list[dict[str, Any]] = [{}, {"keep_projections": True}, {"stateless": True}]
    for target, flag in itertools.product(targets, flags):
        yield {**target, **flag}


def _moves(classes: str) -> dict[str, Any]:
    """`--rename` and `--merge`, from the lines that they put in a Layout."""
    renames = re.findall(r"self\.(\w+) = self\.(\w+)\s+del self\.\2\b", classes)
    merges = re.findall(r"parts = ([\s\w.,()]+?)\s+self\.(\w+) = merged_linear", classes)
    found = {
        "renames": {old: new for new, old in renames},
        "merges": {name: tuple(re.findall(r"self\.(\w+)", parts)) for parts, name in merges},
    }
    return {key: value for key, value in found.items() if value}


def _description_and_author(card: str) -> dict[str, Any]:
    """They stand between the card's title and its first sentence."""
    pattern = r"^# [^\n]*\n\n(?:(.*?)\n\n)??(?:By ([^\n]*)\.\n\n)?(?:Triton|CUDA) kernels for "
    found = re.search(pattern, card, re.M | re.S)
    texts = dict(zip(("description", "author"), found.groups("") if found else (), strict=False))
    as_text = _old("render.markdown").as_text
    # What wasn't escaped is Markdown that the owner added, and is merged as an edit.
    return {key: unescaped(t) for key, t in texts.items() if as_text(unescaped(t)) == t}


def _old(module: str) -> Any:
    _unpack()
    return import_module(f"{_ALIAS}.{module}")


@functools.cache
def _unpack() -> None:
    """Make the old release importable under a name, and an op namespace, of its own."""
    folder = Path(tempfile.mkdtemp(prefix="kernelgen-0.1.0-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    for path in [*folder.glob("kernelgen/**/*.py"), *folder.glob("templates/recipes/**/*.py")]:
        source = path.read_bytes()
        path.write_bytes(
            re.sub(rb'(from |f"|ops\.)kernelgen(?=[._])', rb"\1" + _ALIAS.encode(), source)
        )
    package = sys.modules[_ALIAS] = types.ModuleType(_ALIAS)
    package.__path__ = [str(folder / "kernelgen")]
