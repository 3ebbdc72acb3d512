"""Trying a project on the twin while its files are still in memory."""

import tempfile
import uuid
from functools import partial
from pathlib import Path

from ..builder.store import replace_build
from ..builder.variant import noarch_variant, read_sources
from ..compare.module import try_on_examples
from ..compare.proof import try_before_writing
from ..core.card import read_uses
from ..core.files import Files, write_tree
from ..core.project import open_project, read_text
from ..loading.package import Package
from ..model.original import Originals
from ..plan.facts import Facts, NoModel


def find_fault(files: Files, facts: Facts) -> str | None:
    with tempfile.TemporaryDirectory() as scratch:
        build = partial(throwaway_build, files, scratch)
        if not isinstance(facts, NoModel):
            return try_before_writing(build, facts.twin)
        # From the project's own copy of the code, which has to work where the project goes.
        write_tree(root := Path(scratch, "project"), files)
        return try_on_examples(build, Originals("", open_project(root)).by_layer)


def throwaway_build(files: Files, scratch: str) -> Package:
    root = Path(tempfile.mkdtemp(dir=scratch))
    write_tree(root, files)
    project = open_project(root)
    # The loader caches modules by id, so this build's id must differ from every other's.
    sources = {**read_sources(project), "trial.json": f'"{uuid.uuid4()}"'.encode()}
    devices = ("cpu", "cuda", "rocm", "metal", "xpu")
    variants = [noarch_variant(project, sources, device) for device in devices]
    replace_build(project.root, variants)
    return Package(project.root, read_uses(read_text(project.card)))
