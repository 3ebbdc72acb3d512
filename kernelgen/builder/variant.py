"""The files of one variant, in memory: sources, `_ops.py`, and metadata with a digest."""

import ast
import base64
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import KernelgenError, UsageError
from ..core.files import Files
from ..core.project import Project, read_text
from .ignored import without_ignored
from .native import read_native
from .settings import DEVICES, read_settings

_OPS = '''"""Written by the build: the op namespace that is this build's alone."""

{prelude}

NAMESPACE = "{namespace}"
ops = getattr(torch.ops, NAMESPACE)


def add_op_namespace_prefix(name: str) -> str:
    return f"{{NAMESPACE}}::{{name}}"
'''

_LOAD = """from pathlib import Path

import torch

torch.ops.load_library(str(Path(__file__).with_name("{library}")))"""


@dataclass(frozen=True)
class Variant:
    name: str
    files: Files


def read_sources(project: Project) -> Files:
    """The package's files, by their path inside a variant."""
    if not (project.sources / "__init__.py").is_file():
        raise UsageError(
            f"{project.sources / '__init__.py'} is missing.",
            "The folder under torch-ext/ must match `name` in build.toml.",
        )
    # Any other file in the folder, such as a key, is left out.
    suffixes, paths = {".py", *read_settings(project).data_suffixes}, []
    for path in sorted(project.sources.rglob("*")):
        relative = path.relative_to(project.sources)
        hidden = any(part.startswith(".") or part == "__pycache__" for part in relative.parts)
        if hidden or not (path.is_dir() or path.suffix in suffixes):
            continue
        if not path.resolve().is_relative_to(project.root):
            raise UsageError(
                f"{path} is a link that leads out of the project.", "Copy it in, or remove it."
            )
        if path.is_dir() and path.is_symlink():
            raise UsageError(f"{path} is a link to a folder.", "Move the folder there instead.")
        if path.is_file():
            paths.append(path)
    files = {
        path.relative_to(project.sources).as_posix(): _source(path)
        for path in without_ignored(project.root, paths)
    }
    if "__init__.py" not in files:
        raise UsageError(f"git ignores {project.sources}.", "Take it out of .gitignore.")
    for reserved in ("_ops.py", "metadata.json"):
        files.pop(reserved, None)
    return files


def content_hash(project: Project, sources: Files) -> str:
    """A hash of the sources. It ends the id of every variant that is built from them."""
    described: list[object] = [project.name, project.version, project.license, digest(sources)]
    settings = read_settings(project)
    described += [[device, more] for device in DEVICES if (more := settings.metadata(device))]
    if project.backend == "cuda":
        native = read_native(project)
        units = [[unit.path, *unit.flags] for unit in native.units]
        described += [digest(native.files), units, native.stable_abi]
    return hashlib.sha256(json.dumps(described).encode()).hexdigest()[:16]


def noarch_variant(project: Project, sources: Files, device: str) -> Variant:
    namespace = f"_{project.module}_{device}_{content_hash(project, sources)}"
    files = {**sources, "_ops.py": ops_module(namespace)}
    return Variant(f"torch-{device}", with_metadata(project, files, namespace, {"type": device}))


def ops_module(namespace: str, library: str | None = None) -> bytes:
    prelude = _LOAD.format(library=library) if library else "import torch"
    return _OPS.format(namespace=namespace, prelude=prelude).encode()


def with_metadata(
    project: Project, files: Files, namespace: str, backend: Mapping[str, object]
) -> Files:
    metadata = {
        "name": project.name,
        "id": namespace,
        "version": project.version,
        "license": project.license,
        "python-depends": [],
        **read_settings(project).metadata(str(backend["type"])),
        "backend": backend,
        "digest": {"algorithm": "sha256", "files": digest(files)},
    }
    return {**files, "metadata.json": (json.dumps(metadata, indent=2) + "\n").encode()}


def digest(files: Files) -> dict[str, str]:
    return {
        name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode()
        for name in sorted(files)
    }


def _source(path: Path) -> bytes:
    if path.suffix not in (".py", ".pyi", ".json"):  # `pyext` can list binary files
        return path.read_bytes()
    text = read_text(path)
    if path.suffix == ".py":
        try:
            ast.parse(text)
        except SyntaxError as error:
            raise KernelgenError(
                f"{path}:{error.lineno}: {error.msg}", "Fix it; the last build is untouched."
            ) from None
    return text.encode()
