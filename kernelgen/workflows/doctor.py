"""`kernelgen doctor`: what this machine has, and what each missing piece would allow."""

import os
import platform
import re
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from huggingface_hub import HfApi

from ..builder.toolchain import find_nvcc
from ..core.errors import KernelgenError, UsageError, one_line
from ..hub.failures import LOG_IN, HubError, retrying
from ..hub.remote import has_token

_LIBRARIES = {
    "kernelgen": "run the kernelgen command",
    "torch": "run any model or kernel",
    "transformers": "write and check a project",
    "kernels": "load a built package",
    "huggingface_hub": "publish and download packages",
}


@dataclass(frozen=True)
class Piece:
    name: str
    allows: str
    fix: str  # how to get it
    found: bool
    detail: str


@dataclass(frozen=True)
class Environment:
    pieces: tuple[Piece, ...]


def doctor() -> Environment:
    """Look at the libraries, the GPU, the compilers and the login. Only the last needs the Hub."""
    system = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    python = Piece("python", "run kernelgen", "", True, system)
    libraries = *map(_library, _LIBRARIES), _triton()
    return Environment((python, *libraries, _gpu(), _nvcc(), _cc(), _login()))


def _library(name: str) -> Piece:
    piece = partial(Piece, name, _LIBRARIES[name], "Install kernelgen again with pip.")
    try:
        return piece(True, metadata.version(name))
    except metadata.PackageNotFoundError:
        return piece(False, "not installed")


def _triton() -> Piece:
    """On ROCm and XPU, torch brings Triton under another name, and pip puts PyPI's over it."""
    piece = partial(Piece, "triton", "run and check Triton kernels, on Linux")
    owners = sorted(set(metadata.packages_distributions().get("triton", ())), key="triton".__ne__)
    pinned = [f"{name}=={metadata.version(name)}" for name in owners]
    if not owners:
        return piece("Install kernelgen again with pip.", False, "not installed")
    if len(owners) == 1:
        return piece("", True, pinned[0].removeprefix("triton=="))
    fix = (
        f"Keep torch's own: pip uninstall -y {' '.join(owners)} && "
        f"pip install --no-deps {pinned[-1]} --index-url {_torch_index()}"
    )
    return piece(fix, False, f"{' and '.join(pinned)} have both written triton/")


def _torch_index() -> str:
    """A version such as 2.13.0+rocm7.1 names the index that it came from."""
    return f"https://download.pytorch.org/whl/{metadata.version('torch').partition('+')[2]}"


def _gpu() -> Piece:
    piece = partial(
        Piece,
        "gpu",
        "measure speed, and to check compiled kernels and bfloat16",
        "Without one, checks run under Triton's interpreter.",
    )
    try:
        import torch
    except (ImportError, OSError) as error:
        return piece(False, f"torch doesn't import ({one_line(error)})")
    if not (torch.version.cuda or torch.version.hip):
        return piece(False, "none: this torch is built without CUDA or ROCm")
    if not torch.cuda.is_available():
        return piece(False, "none that torch can see")
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    names = [f"{c.name} ({c.major}.{c.minor}, {c.total_memory / 2**30:.0f} GiB)" for c in cards]
    return piece(True, ", ".join(names))


def _nvcc() -> Piece:
    piece = partial(
        Piece,
        "nvcc",
        "build projects with --backend cuda",
        "Install kernelgen's `cuda` extra, or set CUDA_HOME.",
    )
    if (path := find_nvcc()) is None:
        return piece(False, "not found")
    try:
        said = subprocess.check_output([path, "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError) as error:
        return piece(False, f"{path} doesn't run ({one_line(error)})")
    release = re.search(r"release ([\d.]+)", said)
    return piece(True, f"{release[1] if release else 'an unknown release'} at {path}")


def _cc() -> Piece:
    """Triton compiles a small C module before its first launch, and looks for a compiler so."""
    piece = partial(
        Piece,
        "cc",
        "launch Triton kernels on a GPU, which otherwise fall back to PyTorch",
        "Install gcc or clang (or set CC), and Python's headers: python3-dev on Debian.",
    )
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        return piece(False, f"no {' or '.join(names)}")
    if not Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").is_file():
        return piece(False, f"{path}, but no Python.h")
    return piece(True, path)


def _login() -> Piece:
    piece = partial(Piece, "login", "push, and to read private repos", LOG_IN)
    try:
        if not has_token():
            return piece(False, "no token")
    except UsageError as error:
        return piece(False, error.message)
    try:
        account = retrying("confirm it", HfApi(library_name="kernelgen").whoami, once=True)
    except KernelgenError as error:
        if isinstance(error, HubError) and error.status == 401:
            return piece(False, "the Hub refuses the token")
        return piece(True, f"a token, unconfirmed. {error.message}")
    if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
        return piece(False, f"{account['name']}, with a read-only token")
    return piece(True, account["name"])
