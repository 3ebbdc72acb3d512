"""The package under check, the machine that it runs on, and the progress of the checks."""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from warnings import WarningMessage

import torch
from kernels import get_local_kernel

from ...compare.interpreter import Interpreter, RecordedLaunch
from ...compare.loss import adds_loss
from ...compat.torch import without_matmuls
from ...core.card import Use
from ...core.files import read_tree
from ...loading.package import Package
from ...model import ModelSource, Skeleton, build_skeleton
from ..job import Options, Step
from ..places import source_name
from . import machine
from .device_code import DeviceCode, reachable_from
from .inventory import Kernel, cuda_kernels, triton_kernels
from .verdict import Failed, Skipped, failing_as, shared

OnStep = Callable[[Step, bool], None]


class Setup:
    def __init__(
        self,
        package: Package,
        source: ModelSource,
        options: Options,
        scratch: Path,
        on_step: OnStep,
        cleanup: ExitStack,
    ) -> None:
        self.package, self.source, self.options = package, source, options
        self.scratch, self.cleanup = scratch, cleanup
        self.gpu = machine.has_gpu()
        self.device = "cuda" if self.gpu else "cpu"
        self.half = torch.bfloat16 if self.gpu else torch.float16  # the interpreter has no bfloat16
        self.capped = not (self.gpu or options.full)
        self.interpreter = Interpreter()
        if machine.interprets():
            cleanup.enter_context(self.interpreter.installed())
        self.case = self._check = ""
        self._on_step = on_step
        self._unread: list[WarningMessage] = []
        self._warned: list[tuple[Step, str]] = []

    def begin(self, check: str, warnings: list[WarningMessage]) -> None:
        self.warnings()
        self._check, self._unread = check, warnings
        self.step("")

    def step(self, case: str, *, timed: bool = True) -> None:
        """Name the case that runs next, and restart the time limit."""
        self.warnings()
        self.case = case
        self._on_step(Step(self._check, case), timed)

    def warnings(self) -> list[tuple[Step, str]]:
        """Every warning so far, with its case. They are kept because a package warns only once."""
        self._warned += [(Step(self._check, self.case), str(w.message)) for w in self._unread]
        self._unread.clear()
        return self._warned

    @property
    def variants(self) -> list[Path]:
        folders = (self.package.root / "build").iterdir()
        return sorted(f for f in folders if f.is_dir() and not f.name.startswith((".", "_")))

    @shared
    def sources(self) -> list[tuple[str, ast.Module]]:
        """Each distinct Python file of the build, with the path of its source."""
        trees = {}
        for variant in self.variants:
            for path in sorted(variant.rglob("*.py")):
                name, text = source_name(self.package, path), path.read_bytes()
                if (key := (path.relative_to(variant), text)) not in trees:
                    try:
                        trees[key] = name, ast.parse(text)
                    except SyntaxError as error:
                        raise Failed(f"{name}:{error.lineno}: {error.msg}") from None
        return list(trees.values())

    @shared
    def loadable(self) -> Package:
        """The package, or if it has no variant for the CPU, its pure Python variant for a GPU."""
        for root in [self.package.root, *self._stand_ins()]:
            self.step("Importing the package")
            with failing_as("the package can't be imported as it was built.", self.package):
                try:
                    get_local_kernel(root)
                except FileNotFoundError as error:
                    if "build variant" not in str(error):
                        raise
                else:
                    self.step("")
                    return replace(self.package, root=root)
        names = ", ".join(variant.name for variant in self.variants)
        raise Skipped(f"The package has no variant that loads on this machine, only {names}.")

    def _stand_ins(self) -> list[Path]:
        return [v for v in self.variants if v.name in ("torch-cuda", "torch-rocm", "torch-xpu")]

    @shared
    def module(self) -> ModuleType:
        return get_local_kernel(self.loadable.root)

    @property
    def variant(self) -> Path:
        """The variant that is loaded. The loader may have it already, from a copy elsewhere."""
        folders = Path(str(self.module.__file__)).parts[-3:-1]
        return next(variant for variant in self.variants if variant.name in folders)

    @shared
    def layers(self) -> dict[Use, Any]:
        """The kernel class of each entry of the mapping."""
        if not (self.package.uses or self.package.generated):
            raise Skipped("No mapping says which layers to check: give --use KEY=Class.")
        if not self.package.uses:
            raise Failed(
                "The card shows no KernelConfig, so nothing says what to replace.",
                "the snippet was removed from CARD.md. Restore it, or give --use KEY=Class.",
            )
        if not hasattr(self.module, "layers"):
            raise Failed(
                "The package has no `layers`.", "__init__.py lacks `from . import layers`."
            )
        for use in self.package.uses:
            if not hasattr(self.module.layers, use.layer):
                raise Failed(
                    f"The mapping names {use.layer}, which layers.py doesn't define.",
                    "the class was renamed in layers.py and not in the card, or the reverse.",
                )
        return {use: getattr(self.module.layers, use.layer) for use in self.package.uses}

    @property
    def replacements(self) -> list[Use]:
        """The entries that replace stock code. A fused loss doesn't, and has a check of its own."""
        return [use for use, layer in self.layers.items() if not adds_loss(layer)]

    @property
    def readers(self) -> set[str]:
        """Such as "nf4" or "fp8_experts": each `read_...` that layers.py has from quantized/."""
        functions = (f for f in vars(self.module.layers).values() if inspect.isfunction(f))
        return {
            f.__name__.removeprefix("read_") for f in functions if ".quantized." in f.__module__
        }

    @shared
    def device_code(self) -> dict[Use, DeviceCode]:
        return {use: reachable_from(cls, self.module) for use, cls in self.layers.items()}

    @shared
    def triton_kernels(self) -> list[Kernel]:
        return triton_kernels(self.files)

    @shared
    def kernels(self) -> list[Kernel]:
        """Those that this machine can't load count too."""
        libraries = sorted((self.package.root / "build").rglob("*.so"))
        compiled = {kernel.name: kernel for path in libraries for kernel in cuda_kernels(path)}
        return [*self.triton_kernels, *compiled.values()]

    @shared
    def files(self) -> dict[str, bytes]:
        """The Python files, by their path in the package."""
        try:
            return read_tree(Path(str(self.module.__file__)).parent, ".py")
        except Skipped:
            return read_tree(self.variants[0], ".py")

    def module_of(self, kernel: Kernel) -> str:
        parts = Path(self.module.__name__, kernel.file).with_suffix("").parts
        return ".".join(parts).removesuffix(".__init__")

    @shared
    def skeleton(self) -> Skeleton:
        return build_skeleton(self.source)

    @property
    def has_triton(self) -> bool:
        return any(code.triton or code.unimportable for code in self.device_code.values())

    @contextmanager
    def dry_run(self) -> Iterator[list[RecordedLaunch]]:
        """Record the launches that a GPU would get, and run none of them."""
        with self.interpreter.dry() as recorded, without_matmuls(), ExitStack() as patches:
            backend = sys.modules.get(f"{self.module.__name__}._support.backend")
            if dtypes := getattr(backend, "DTYPES", None):  # the interpreter's lack bfloat16
                patches.enter_context(patch.object(backend, "DTYPES", (*dtypes, torch.bfloat16)))
            yield recorded

    def require_gpu(self) -> None:
        if not self.gpu:
            raise Skipped("It needs a GPU.")

    def proved(self, detail: str) -> str:
        """Return `detail`, or skip the check if only the package's PyTorch fall-back was run."""
        reason = self.why_kernels_cant_run()
        if not (reason or self.gpu or self.interpreter.launches) and self.has_triton:
            reason = "no Triton kernel was launched on the CPU."
        if reason:
            raise Skipped(f"Only the PyTorch fall-back ran, and it is right: {reason}")
        return detail

    def why_kernels_cant_run(self) -> str:
        """Empty if this machine can run the package's device code, or if it has none."""
        project = self.package.project
        with_binary = [variant for variant in self.variants if any(variant.rglob("*.so"))]
        compiled = with_binary or (project and project.backend == "cuda")
        if compiled and self.variant not in with_binary:
            return "no binary is for this Torch and GPU." if self.gpu else "CUDA code needs a GPU."
        if self.has_triton and not (self.gpu or machine.interprets()):
            return "Triton's interpreter isn't available here."
        return ""
