"""Every variant has metadata that the loader accepts, and an id of its own."""

import re
from collections.abc import Iterator
from pathlib import Path

from kernels import Metadata

from ...core.errors import one_line
from ..harness.subject import Subject
from ..harness.verdict import Failed, fail_on

_REBUILD = "the build was edited by hand, or holds a variant of an older one. Build it again."


def run(subject: Subject) -> str:
    read = {variant: _read(variant) for variant in subject.variants}
    problems = [f"{v.name}: {problem}" for v, m in read.items() for problem in _problems(v, m)]
    if len({metadata.id for metadata in read.values()}) < len(read):
        problems.append("Two variants have the same id.")
    if len({(str(metadata.name), metadata.version) for metadata in read.values()}) > 1:
        problems.append("The variants disagree on the name or the version.")
    if len({path.read_bytes() for v in read for path in v.glob("layers.py")}) > 1:
        problems.append("The variants have different layers.py files; the loader takes only one.")
    fail_on(problems, _REBUILD)
    return f"Valid in {', '.join(variant.name for variant in read)}."


def _read(variant: Path) -> Metadata:
    try:
        return Metadata.read_from_file(variant / "metadata.json")
    except (OSError, ValueError) as error:
        what = f"The loader can't read {variant.name}/metadata.json: {one_line(error)}"
        raise Failed(what, _REBUILD) from None


def _problems(variant: Path, metadata: Metadata) -> Iterator[str]:
    if not re.fullmatch(r"\w+_(?=[a-z]*\d|[a-f]{7})[0-9a-z]{7,}(_dirty)?", metadata.id):
        yield (
            f"the id {metadata.id!r} must be an identifier that ends in a hash of the sources. "
            "Two builds with one id can't load in one process."
        )
    if metadata.version is None or metadata.version < 0:
        yield "there is no version."
    if not metadata.license:
        yield "there is no licence."
    for name in {"triton", "transformers", "torch"}.intersection(metadata.python_depends):
        yield f"the loader refuses {name} in python-depends."
    backend = str(metadata.backend.backend_type).lower()
    if not re.search(rf"-({'cu' if backend == 'cuda' else backend}|universal)", variant.name):
        yield f"its metadata says that it is for {backend}."
