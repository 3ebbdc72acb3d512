"""The code that a kernel ships: the files of `templates/package/` that its layer imports."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath

from ..core.files import read_tree
from ..core.paths import PACKAGE_TEMPLATE
from .python import formatted

SUPPORT = "_support"
# What a package's `__init__.py` imports, by whether the project has a model.
FRONT = {True: ("adoption", "loading"), False: ("original_classes",)}


def bodies(
    layers: str, own_files: Mapping[str, str], backend: str, front: Iterable[str] = ()
) -> dict[str, str]:
    """Every file that `layers` imports, directly or not, by its path in the package.

    In a CUDA project, `x_cuda.py` is shipped as `x.py`, along with each folder's `cuda/` sources.
    """
    available = available_files(own_files, backend)
    wanted = imported_files("layers.py", layers)
    always = [f"{SUPPORT}/{name}.py" for name in ("__init__", *front)]
    shipped = with_their_imports([*always, *wanted], available)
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
    """Each file that a relative import in `source` could need.

    Importing one file of an op doesn't need its `__init__.py`, which would bring all the others.
    """
    folders = PurePosixPath(path).parent.parts
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            above = folders[: len(folders) + 1 - node.level]
            module = PurePosixPath(*above, *(node.module or "").split("."))
            for stem in (module / name.name for name in node.names):
                yield from (f"{module}.py", f"{stem}.py", f"{stem}/__init__.py")
                if not (PACKAGE_TEMPLATE / module.name / f"{stem.name}.py").is_file():
                    yield f"{module}/__init__.py"
