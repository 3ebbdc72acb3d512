"""Finding nvcc and Torch's headers, without importing torch."""

import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from ..core.errors import KernelgenError, UsageError

INSTALL_NVCC = (
    "Install kernelgen with its `cuda` extra, which brings NVIDIA's compiler wheels; "
    "or install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME."
)


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    release: tuple[int, int]
    host: str  # the C++ compiler that nvcc calls

    @property
    def command(self) -> list[str]:
        return [str(self.nvcc), "-ccbin", self.host]

    @property
    def cuda(self) -> str:
        """The CUDA release as a variant's name spells it, such as cu130."""
        return "cu{}{}".format(*self.release)

    def versions(self) -> str:
        return run([self.nvcc, "--version"]) + run([self.host, "--version"])

    def known_archs(self) -> list[str]:
        return run([self.nvcc, "--list-gpu-code"]).split()

    def runtime_folder(self) -> Path | None:
        """Where libcudart is in NVIDIA's wheels and in conda, whose nvcc doesn't look there."""
        folder = self.nvcc.resolve().parents[1] / "lib"
        return folder if any(folder.glob("libcudart.so*")) else None


def find_nvcc() -> Path | None:
    """The nvcc under CUDA_HOME, or else on PATH, or else from NVIDIA's wheels."""
    home = os.environ.get("CUDA_HOME", "").strip()
    wheels = find_spec("nvidia")
    candidates = [
        *([Path(home, "bin", "nvcc").expanduser()] if home else []),
        Path("nvcc"),
        *(
            nvcc
            for folder in (wheels and wheels.submodule_search_locations) or []
            for nvcc in sorted(Path(folder).glob("cu*/bin/nvcc"), reverse=True)
        ),
    ]
    return next((Path(found).absolute() for found in map(shutil.which, candidates) if found), None)


def find_toolchain() -> Toolchain:
    if sys.platform != "linux":
        raise UsageError(
            f"A CUDA project builds on Linux only, and this is {platform.system()}.",
            "Build it there, or use --backend triton.",
        )
    if (nvcc := find_nvcc()) is None:
        raise UsageError("This project has CUDA sources, and there is no nvcc.", INSTALL_NVCC)
    host = os.environ.get("CXX", "").strip() or "g++"
    if (found := shutil.which(host)) is None:
        raise UsageError(
            f"nvcc needs a C++ compiler, and there is no {host}.",
            "Install g++, or set CXX to the path of one.",
        )
    if not (release := re.search(r"release (\d+)\.(\d+)", run([nvcc, "--version"]))):
        raise UsageError(f"{nvcc} doesn't say which release it is.", INSTALL_NVCC)
    host = str(Path(found).absolute()) if os.sep in host else host
    return Toolchain(nvcc, (int(release[1]), int(release[2])), host)


@dataclass(frozen=True)
class Torch:
    folder: Path
    version: str
    cuda: str | None

    @property
    def release(self) -> tuple[int, int]:
        major, minor = self.version.split(".")[:2]
        return int(major), int(minor)


def installed_torch() -> Torch:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("The build needs Torch's headers.", "Install torch.")
    folder = Path(spec.origin).parent
    facts = runpy.run_path(str(folder / "version.py"))
    return Torch(folder, facts["__version__"], facts["cuda"])


def run(command: Sequence[str | Path], folder: Path | None = None, *, failure: str = "") -> str:
    """Run a tool and return its output. If it fails, the error quotes that after `failure`."""
    done = subprocess.run(
        command,
        cwd=folder,
        env={**os.environ, "LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise KernelgenError(
            f"{failure or f'{command[0]} failed'}:\n{done.stdout.strip()}",
            "The last build is untouched.",
        )
    return done.stdout
