"""A class or a function in a person's own code, which `--from` names. No model holds it."""

import copy
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...compat.torch import version_of
from ...core.commands import short_path
from ...core.errors import KernelgenError, Refused, UsageError, one_line, suggest
from ...core.origin import ORIGINAL, Origin
from ...core.project import Project
from ..calls import Call
from ..nested import map_tensors, tensors_in
from ..quiet import own_randomness, quietly
from .example import CPU, Example, called
from .importing import Folders, from_root, is_installed, is_own, root_of
from .shrinking import MOST_NUMBERS, Shrinker

_ADD_THESE = """Add {what} to {where}, or to a file that you name with --example:
{init}
def get_inputs():  # the arguments of {callee}
    return [torch.randn(8, 512, 1024)]"""
_INIT = """
def get_init_inputs():  # the arguments of {name}(...)
    return [1024]
"""


@dataclass(frozen=True, eq=False)
class Original:
    origin: Origin  # with paths from the folder that holds `files`
    example: Example
    folders: Folders

    @property
    def name(self) -> str:
        return str(self.example.target.__name__)

    @cached_property
    def shrinker(self) -> Shrinker:
        with _explained(f"The example of {self.name} can't be built", self.folders):
            return Shrinker(self.example)

    @cached_property
    def small(self) -> Call:
        """A real call, at sizes that the interpreter can take."""
        shrinker = self.shrinker
        outline = shrinker.outline(shrinker.small) or shrinker.full
        if outline.largest > MOST_NUMBERS:
            raise Refused(
                f"The example of {self.name} can't be made small enough to try: one tensor keeps "
                f"{outline.largest:,} numbers.",
                "Pass its sizes through get_init_inputs(), or name a smaller one with --example.",
            )
        with _explained(f"{self.name} fails on its example", self.folders):
            call = called(self.example.build(shrinker.small, CPU))
        if not tensors_in(call.output):
            raise Refused(
                f"{self.name} returns no tensor, so there is nothing to compare.",
                "Return a tensor, or a tuple, a list or a dict of them.",
            )
        return call

    @cached_property
    def overwrites(self) -> bool:
        """Whether it writes to an argument."""
        args, kwargs = map_tensors(torch.clone, (self.small.args, self.small.kwargs))
        before = [version_of(tensor) for tensor in tensors_in((args, kwargs))]
        with quietly(), own_randomness(0), redirect_stdout(sys.stderr), torch.no_grad():
            copy.deepcopy(self.small.module)(*args, **kwargs)
        return before != [version_of(tensor) for tensor in tensors_in((args, kwargs))]

    @cached_property
    def is_differentiable(self) -> bool:
        def asking(tensor: Tensor) -> Tensor:
            return tensor.detach().requires_grad_(tensor.is_floating_point())

        args, kwargs = map_tensors(asking, (self.small.args, self.small.kwargs))
        call = replace(
            self.small, module=copy.deepcopy(self.small.module), args=args, kwargs=kwargs
        )
        return any(output.requires_grad for output in tensors_in(called(call, grad=True).output))

    @property
    def full(self) -> Call | None:
        """The call at the example's own sizes on the meta device, if the code runs there."""
        try:
            return None if self.shrinker.full.error else called(self.shrinker.call)
        except Exception:  # it makes a tensor on the CPU
            return None

    @property
    def files(self) -> dict[str, bytes]:
        """Those that a project keeps. An installed library's aren't among them."""
        self.small  # noqa: B018  (a function may import a file only as it runs)
        return self.folders.imported()


@dataclass(frozen=True)
class Originals:
    """In place of a model, for a project whose kernels come from `--from`."""

    name: str
    project: Project | None = None
    options: tuple[str, ...] = ()  # no command needs any, since the code is the owner's

    @cached_property
    def by_layer(self) -> dict[str, Original]:
        kernels = self.project.kernels if self.project else ()
        return {k.layer: self.kept(k.request) for k in kernels if "from" in k.request}

    def kept(self, request: Any) -> Original:
        """The project's copy, for the `request` of a kernel in its manifest."""
        assert self.project
        origin, folder = Origin.recorded(request, self.project.root)
        return load_original(origin, folder)


def load_original(origin: Origin, folder: Path) -> Original:
    """Runs the files. Their paths start from `folder`."""
    file, example_file = (origin.path(name, folder) for name in (origin.file, origin.example))
    dotted = origin.module
    if file and is_installed(file):
        dotted, file = ".".join(from_root(file).with_suffix("").parts), None
    roots = [root_of(file) if file else folder, *([root_of(example_file)] if example_file else [])]
    folders = Folders(roots, [folder])
    names = [from_root(path).as_posix() if path else None for path in (file, example_file)]
    if names[1] and roots[0] != roots[1] and (roots[0] / names[1]).is_file():
        raise UsageError(f"There are two files named {names[1]}.", "Rename the example's.")

    with _explained(f"Can't import {origin.place}", folders):
        home = folders.file(file) if file else folders.module(dotted)
    with _explained(f"Can't import {origin.example}", folders):
        examples = folders.file(example_file) if example_file else home
    target = _target(home, origin)
    example = _example(target, examples, origin.example or origin.file or "a file of yours")
    return Original(Origin(names[0] or dotted, origin.name, names[1]), example, folders)


def _target(home: ModuleType, origin: Origin) -> Any:
    def is_usable(value: Any) -> bool:
        return issubclass(value, nn.Module) if isinstance(value, type) else inspect.isroutine(value)

    target: Any = home
    for name in origin.name.split("."):
        target = getattr(target, name, None)
    if target is None:
        own = {n: v for n, v in vars(home).items() if getattr(v, "__module__", 0) == home.__name__}
        known = [n for n in own if is_usable(own[n]) and n not in ("get_inputs", "get_init_inputs")]
        fix = suggest(origin.name, known) if known else "It defines no module and no function."
        raise UsageError(f"{origin.place} has no {origin.name}.", fix)
    if not is_usable(target):
        raise UsageError(
            f"{origin.name} is neither a subclass of nn.Module nor a function.",
            "Name its class." if isinstance(target, nn.Module) else "Name one of those.",
        )
    if getattr(target, "forward", None) is nn.Module.forward:
        raise UsageError(f"{origin.name} has no `forward`.", "Name a class that has one.")
    return target


def _example(target: Any, examples: ModuleType, where: str) -> Example:
    get_init, get = (getattr(examples, n, None) for n in ("get_init_inputs", "get_inputs"))
    name, is_class = target.__name__, isinstance(target, type)
    parameters = inspect.signature(target).parameters.values() if is_class else ()
    needs_init = any(p.default is p.empty and "VAR" not in p.kind.name for p in parameters)
    if callable(get) and (callable(get_init) or not needs_init):
        return Example(target, get_init or list, get)
    raise UsageError(
        f"There are no example arguments for {name}.",
        _ADD_THESE.format(
            what="these" if is_class else "this",
            where=where,
            init=_INIT.format(name=name) * is_class,
            callee="its forward" if is_class else f"{name}(...)",
        ),
    )


@contextmanager
def _explained(what: str, folders: Folders) -> Iterator[None]:
    """An error in the person's code, with the last line of theirs that it came through."""
    try:
        with own_randomness(0), redirect_stdout(sys.stderr):
            yield
    except KernelgenError:
        raise
    except (Exception, SystemExit) as error:
        places = [
            f", at {short_path(Path(frame.f_code.co_filename))}:{line}"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if is_own(frame.f_globals.get("__name__"))
        ]
        problem = one_line(error).replace(f"{folders.name}.", "") + "".join(places[-1:])
        fix = "Fix that, and try again."
        if isinstance(error, SystemExit):
            fix = 'Put what it runs as a script under `if __name__ == "__main__":`.'
        elif isinstance(error, OSError) and folders.first[0].parent.name == ORIGINAL:
            fix = (
                "A project keeps only the Python files that the code imports. Let it need no other."
            )
        raise UsageError(f"{what} ({problem}).", fix) from error
