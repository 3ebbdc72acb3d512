"""A change to what a project gets needs a new version, or `update` has no way to announce it."""

import hashlib
from pathlib import Path

from kernelgen.core.generator import VERSION

ROOT = Path(__file__).parents[2]
# The files that are copied into a project, and the code that writes the others.
FOLDERS = [
    "templates",
    *(f"kernelgen/{name}" for name in ("deriving", "plan", "recipes", "render")),
]
# Add a line for each version. Never edit the line of one that has been released.
DIGESTS = {
    "0.3.0": "a7e0e6f9c75a4a40",
}


def digest():
    found = hashlib.sha256()
    for path in sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob("*")):
        if path.is_file() and not {"__pycache__", ".ruff_cache"} & {*path.parts}:
            found.update(path.relative_to(ROOT).as_posix().encode())
            found.update(path.read_bytes().replace(b"\r\n", b"\n"))
    return found.hexdigest()[:16]


def test_the_templates_are_those_of_this_version():
    assert [*DIGESTS.items()][-1] == (VERSION, digest()), (
        "Raise the version in core/generator.py and pyproject.toml, and add its digest here."
    )
