"""Importing a person's files under a name of their own, so that no two projects' `utils` clash."""

import builtins
import sys
import sysconfig
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from itertools import count
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

_PREFIX = "_kernelgen_original_"
_numbers = count()


class Folders:
    """Where the files are. Nothing is added to `sys.path`, and no bytecode is written.

    A module in `first` hides an installed one, as a script's neighbours do. One in `last` doesn't.
    """

    def __init__(self, first: Sequence[Path], last: Sequence[Path] = ()) -> None:
        self.first, self.all = first, [*dict.fromkeys([*first, *last])]
        self.name = f"{_PREFIX}{next(_numbers)}"
        package = module_from_spec(ModuleSpec(self.name, None, is_package=True))
        package.__path__ = [str(folder) for folder in self.all]
        vars(package)["builtins"] = {**vars(builtins), "__import__": self._import}
        sys.modules[self.name] = package
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    def module(self, dotted: str) -> ModuleType:
        return import_module(f"{self.name}.{dotted}" if self._holds(dotted) else dotted)

    def file(self, path: Path) -> ModuleType:
        parts = self.relative(path).with_suffix("").parts
        if not any("." in part for part in parts):
            return import_module(".".join([self.name, *parts]).removesuffix(".__init__"))
        name = f"{self.name}.{path.stem.replace('.', '_')}"
        spec = spec_from_file_location(name, path, loader=_Loader(name, str(path)))
        assert spec and spec.loader
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def relative(self, path: Path) -> Path:
        return next(path.relative_to(root) for root in self.all if path.is_relative_to(root))

    def imported(self) -> dict[str, bytes]:
        """The files that have been imported so far, by their paths in one folder."""
        ours = [m for name, m in list(sys.modules.items()) if name.startswith(f"{self.name}.")]
        paths = [Path(file) for module in ours if (file := getattr(module, "__file__", None))]
        return {self.relative(path).as_posix(): path.read_bytes() for path in paths}

    def _holds(self, dotted: str) -> bool:
        top = dotted.partition(".")[0]
        if any(
            (f / f"{top}.py").is_file() or (f / top / "__init__.py").is_file() for f in self.first
        ):
            return True
        is_here = any((f / f"{top}.py").is_file() or (f / top).is_dir() for f in self.all)
        return is_here and top not in sys.modules and find_spec(top) is None

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> ModuleType:
        if level or not self._holds(name):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self.name}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self.name}.{name.partition('.')[0]}"]


def is_own(module: str | None) -> bool:
    """Whether the module of this name is one of a person's files, and not an installed one."""
    return str(module).startswith(_PREFIX)


def root_of(file: Path) -> Path:
    """The folder that absolute imports start from: the one above the file's outermost package."""
    return next(folder for folder in file.parents if not (folder / "__init__.py").is_file())


def is_installed(file: Path) -> bool:
    return root_of(file) in {Path(sysconfig.get_path(n)).resolve() for n in ("purelib", "platlib")}


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = sys.modules[self.name.partition(".")[0]].builtins
        super().exec_module(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not is_own(name):
            return None
        PathFinder.invalidate_caches()  # a file may be newer than the folder's listing
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
