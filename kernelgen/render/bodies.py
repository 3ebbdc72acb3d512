"""Kernel code, copied from the recipes' folders as it is."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..paths import RECIPES
from .python import formatted, relative_imports

# These match a recipe to a model, or stand in for the build, and stay with kernelgen.
_NOT_COPIED = {"recipe.py", "match.py", "_ops.py"}
# The word in the starter op's code that becomes the author's name for it.
_PLACEHOLDER = "starter"


def python_bodies(ops: Mapping[str, str], backend: str, users: Iterable[str]) -> dict[str, str]:
    """The ops' modules, and the shared ones that they or `users` import, by path in a package."""
    files = {
        f"{name}/{file}": text if folder == name else formatted(_renamed(text, folder, name))
        for folder, name in ops.items()
        for file, text in _modules(RECIPES / folder, backend).items()
    }
    shared = _modules(RECIPES, backend)
    pending = [*files.values(), *users]
    while pending:
        for file in (f"{name}.py" for name in relative_imports(pending.pop())):
            if file in shared and file not in files:
                files[file] = shared[file]
                pending.append(shared[file])
    return files


def native_bodies(ops: Mapping[str, str]) -> dict[str, str]:
    """The C++ and CUDA sources, by name in `csrc/`."""
    return {
        _renamed(path.name, folder, name): _renamed(path.read_text("utf-8"), folder, name)
        for folder, name in {"": "", **ops}.items()
        for path in sorted((RECIPES / folder / "cuda").glob("*.*"))
    }


def _modules(folder: Path, backend: str) -> dict[str, str]:
    """`x_cuda.py` takes the place of `x.py` in a CUDA project, which gets no Triton code."""
    paths = [path for path in sorted(folder.glob("*.py")) if path.name not in _NOT_COPIED]
    texts = {path.name: path.read_text("utf-8") for path in paths}
    cuda = {
        name.replace("_cuda.py", ".py"): texts.pop(name)
        for name in list(texts)
        if name.endswith("_cuda.py")
    }
    if backend == "triton":
        return texts
    return {n: t for n, t in texts.items() if not re.search(r"^import triton", t, re.M)} | cuda


def _renamed(text: str, folder: str, name: str) -> str:
    return text if folder == name else text.replace(_PLACEHOLDER, name)
