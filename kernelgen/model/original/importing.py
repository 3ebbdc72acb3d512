"""Importing a person's files under a name of their own, so that no two projects' `utils` clash."""

import builtins
import sys
import sysconfig
from collections import Counter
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
        self.first, self.all = list(first), [*dict.fromkeys([*first, *last])]
        self.name, self._path_before = f"{_PREFIX}{next(_numbers)}", Counter(sys.path)
        package = module_from_spec(ModuleSpec(self.name, None, is_package=True))
        package.__path__ = [str(folder) for folder in self.all]
        vars(package)["builtins"] = {**vars(builtins), "__import__": self._import}
        sys.modules[self.name] = package
        PathFinder.invalidate_caches()  # a file may be newer than its folder's listing
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    def module(self, dotted: str) -> ModuleType:
        return import_module(f"{self.name}.{dotted}" if self._holds(dotted) else dotted)

    def file(self, path: Path) -> ModuleType:
        parts = from_root(path).with_suffix("").parts
        if not any("." in part for part in parts):
            return import_module(".".join([self.name, *parts]).removesuffix(".__init__"))
        name = ".".join([self.name, *(part.replace(".", "_") for part in parts)])
        spec = spec_from_file_location(name, path, loader=_Loader(name, str(path)))
        assert spec and spec.loader
        sys.modules[name] = module = module_from_spec(spec)
        spec.loader.exec_module(module)
        return module

    def imported(self) -> dict[str, bytes]:
        """The files that have been imported so far, by their paths in one folder."""
        files = {}
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{self.name}.") and (file := vars(module).get("__file__")):
                folders = str(module.__package__).split(".")[1:]
                files["/".join([*folders, Path(file).name])] = Path(file).read_bytes()
        return files

    def _holds(self, dotted: str) -> bool:
        self._follow_sys_path()
        top = dotted.partition(".")[0]
        if top in sys.builtin_module_names:
            return False
        near = PathFinder.find_spec(top, [str(folder) for folder in self.first])
        if near and near.origin:  # not a bare folder, which any installed module comes before
            return True
        if (here := PathFinder.find_spec(top, [str(folder) for folder in self.all])) is None:
            return False
        installed = (
            getattr(sys.modules[top], "__spec__", None) if top in sys.modules else find_spec(top)
        )
        places = {spec.origin and Path(spec.origin).resolve() for spec in (installed or here, here)}
        return len(places) == 1

    def _follow_sys_path(self) -> None:
        """A script may add the folder of its neighbours there."""
        for entry in Counter(sys.path) - self._path_before:
            folder = Path(entry).resolve()
            if folder not in self.all and not folder.is_relative_to(sys.prefix):
                self.all.append(folder)
                sys.modules[self.name].__path__.append(str(folder))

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


def from_root(file: Path) -> Path:
    return file.relative_to(root_of(file))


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
        spec = PathFinder.find_spec(name, path)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec
