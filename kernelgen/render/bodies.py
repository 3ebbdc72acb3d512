"""The code that a kernel ships: the files of `templates/package/` that its layer imports."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from ..core.files import read_tree
from ..core.paths import PACKAGE_TEMPLATE
from .python import formatted

SUPPORT = "_support"


def bodies(layers: str, own_files: Mapping[str, str], backend: str) -> dict[str, str]:
    """Every file that `layers` imports, directly or not, by its path in the package.

    In a CUDA project, `x_cuda.py` is shipped as `x.py`, along with each folder's `cuda/` sources.
    """
    available = available_files(own_files, backend)
    shipped = with_their_imports(imported_files("layers.py", layers), available)
    if backend == "cuda":
        native = tuple(f"{path.partition('/')[0]}/cuda/" for path in shipped)
        shipped |= {path: text for path, text in available.items() if path.startswith(native)}
    return dict(sorted(shipped.items()))


def with_their_imports(paths: Iterable[str], available: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    waiting = list(paths)
    while waiting:
        if (path := waiting.pop()) in available and path not in found:
            found[path] = available[path]
            waiting += imported_files(path, found[path])
    return found


def available_files(own_files: Mapping[str, str], backend: str) -> dict[str, str]:
    """All that a package with this back end could ship."""
    available = {path: content.decode() for path, content in read_tree(PACKAGE_TEMPLATE).items()}
    del available["_ops.py"], available["__init__.py"]  # from the build, and the project template
    for path, text in own_files.items():
        available[path] = formatted(text) if path.endswith(".py") else text
    if backend == "cuda":
        available |= {
            path.replace("_cuda.py", ".py"): available[path] for path in _for_cuda(available)
        }
    return available


def _for_cuda(paths: Mapping[str, str]) -> list[str]:
    return [path for path in paths if path.endswith("_cuda.py")]


def imported_files(path: str, source: str) -> Iterator[str]:
    """Each file that a relative import in `source` could refer to, with its parent packages."""
    folders = PurePosixPath(path).parent.parts
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = [*folders[: len(folders) + 1 - node.level], *(node.module or "").split(".")]
            for name in node.names:
                parts = [*filter(None, module), name.name]
                for depth in range(1, len(parts) + 1):
                    stem = "/".join(parts[:depth])
                    yield from (f"{stem}.py", f"{stem}/__init__.py")
