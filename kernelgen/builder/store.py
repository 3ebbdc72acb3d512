"""Putting variants in `build/`: all of them or none, and never over someone else's files."""

import json
import re
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..core.errors import UsageError
from ..core.files import Files, read_tree, write_tree
from .variant import Variant

_OUR_ID = re.compile(r"_\w+_[0-9a-f]{16}")  # kernel-builder's ids end in a git revision


def replace_build(root: Path, variants: Sequence[Variant]) -> bool:
    """Make these the only variants in `root/build`. False if they were already.

    Loose files and hidden folders there stay, since the loader doesn't look at them.
    """
    target = root / "build"
    present = {path.name: read_tree(path) for path in target.glob("[!._]*") if path.is_dir()}
    if present == {variant.name: variant.files for variant in variants}:
        return False
    foreign = [str(p) for name in sorted(present) for p in _foreign(target / name, present[name])]
    if foreign:
        raise UsageError(
            f"kernelgen didn't write {', '.join(foreign)}, so it won't remove or replace that.",
            "Move it out of build/, or delete it: the loader would mix it with the new build.",
        )
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target, prefix=".swap-") as scratch, ExitStack() as undo:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        old.mkdir()
        for variant in variants:
            write_tree(new / variant.name, variant.files)
        moves = [(target / name, old / name) for name in present]
        moves += [(new / variant.name, target / variant.name) for variant in variants]
        for source, destination in moves:
            source.rename(destination)
            undo.callback(destination.rename, source)
        undo.pop_all()
    return True


def is_built_elsewhere(root: Path) -> bool:
    """Whether `root/build` holds a variant that another builder wrote."""
    return any(not _is_ours(path.read_bytes()) for path in root.glob("build/*/metadata.json"))


def _is_ours(metadata: bytes) -> bool:
    try:
        values = json.loads(metadata)
        return bool(_OUR_ID.fullmatch(values["id"])) and "provenance" not in values
    except (ValueError, LookupError, TypeError):
        return False


def _foreign(folder: Path, files: Files) -> list[Path]:
    """`folder`, if it isn't a variant of ours. Otherwise the files that were added to it."""
    names = [name for name in files if Path(name).name not in ("metadata.json", ".DS_Store")]
    with suppress(LookupError, TypeError):
        if _is_ours(files["metadata.json"]):
            built = json.loads(files["metadata.json"])["digest"]["files"]
            return [folder / name for name in names if name not in built]
    return [folder] if files else []
