"""Compiling and linking with nvcc. Object files are cached under a hash of their inputs."""

import hashlib
import json
import logging
import os
import shutil
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..core.errors import KernelgenError
from ..core.files import Files, read_tree, write_tree
from .archs import Arch
from .native import Native
from .portability import too_new, unresolved_symbols
from .toolchain import Toolchain, Torch, run
from .variant import digest

log = logging.getLogger(__name__)

OBJECTS = ".objects"
_SUPPORT = ".kernelgen"  # where the files of support/ are put while compiling


@dataclass(frozen=True)
class _CompileJob:
    path: str
    command: list[str]
    output: Path


def support_files() -> Files:
    files = read_tree(Path(__file__).with_name("support"))
    return {f"{_SUPPORT}/{name}": content for name, content in files.items()}


def compile_binary(
    root: Path,
    native: Native,
    namespace: str,
    archs: Sequence[Arch],
    toolchain: Toolchain,
    torch: Torch,
) -> bytes:
    cache = root / OBJECTS
    write_tree(cache, {".gitignore": b"*\n"})
    jobs = _jobs(cache, native, namespace, archs, toolchain, torch)
    # Compile a copy, so that an edit made meanwhile isn't cached under the old text's hash.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_tree(folder, {**native.files, **support_files()})
        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            waiting = [job for job in jobs if not job.output.exists()]
            list(pool.map(lambda job: _compile(job, folder, archs), waiting))
        finally:
            pool.shutdown(cancel_futures=True)
        binary = _link(jobs, folder, toolchain, stable=native.stable_abi is not None)
    for stale in set(cache.glob("*.o")) - {job.output for job in jobs}:
        stale.unlink(missing_ok=True)
    return binary


def _jobs(
    cache: Path,
    native: Native,
    namespace: str,
    archs: Sequence[Arch],
    toolchain: Toolchain,
    torch: Torch,
) -> list[_CompileJob]:
    headers = torch.folder / "include"
    common = [
        *toolchain.command,
        *("-O3", "-DNDEBUG", "-DUSE_CUDA", "-DCUDA_KERNEL"),
        *_abi_flags(native.stable_abi, headers),
        *("-isystem", str(headers), f"-I{_SUPPORT}", "-Xcompiler=-fPIC"),
        # Error messages would otherwise publish this machine's folders.
        f'-Xcompiler="-ffile-prefix-map={headers}/="',
    ]
    environment = [toolchain.versions(), torch.version, digest(support_files())]

    def job(path: str, flags: Sequence[str], inputs: Files) -> _CompileJob:
        command = [*common, *flags]
        if path.endswith(".cu"):
            command += [flag for arch in archs for flag in arch.flags]
        if any(b"TORCH_EXTENSION_NAME" in content for content in inputs.values()):
            command.append(f"-DTORCH_EXTENSION_NAME={namespace}")
        key = json.dumps([path, command, digest(inputs), environment])
        return _CompileJob(
            path, command, cache / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.o"
        )

    units = sorted(native.units, key=lambda unit: not unit.path.endswith(".cu"))  # slowest first
    jobs = [job(unit.path, unit.flags, native.inputs(unit.path)) for unit in units]
    return [*jobs, job(f"{_SUPPORT}/manylinux.cpp", [], {})]


def _abi_flags(stable_abi: tuple[int, int] | None, headers: Path) -> list[str]:
    if stable_abi:
        major, minor = stable_abi
        return ["-std=c++17", f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#x}"]
    return [
        *("-std=c++20", "--expt-relaxed-constexpr", "--expt-extended-lambda"),
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",  # a header that a CPU-only Torch lacks
        *("-isystem", str(headers / "torch/csrc/api/include")),
        *("-isystem", sysconfig.get_path("include")),
    ]


def _compile(job: _CompileJob, folder: Path, archs: Sequence[Arch]) -> None:
    if job.path.endswith(".cu"):
        log.info("Compiling %s for %s", job.path, ", ".join(arch.sm for arch in archs))
    elif not job.path.startswith(_SUPPORT):
        log.info("Compiling %s", job.path)
    command = [*job.command, "--threads=0", "-c", job.path, "-o", job.output.name]
    if warnings := run(command, folder, failure=f"{job.path} didn't compile").strip():
        log.warning("%s", warnings)
    with tempfile.TemporaryDirectory(dir=job.output.parent) as beside:  # an atomic write
        Path(shutil.copy(folder / job.output.name, beside)).replace(job.output)


def _link(
    jobs: Sequence[_CompileJob], folder: Path, toolchain: Toolchain, *, stable: bool
) -> bytes:
    # Torch has loaded its libraries by the time it loads the binary, so the link needs only
    # their names. Empty stub libraries provide those, even with a CPU-only Torch.
    (folder / "empty.cpp").touch()
    stubs = ["libtorch_cpu.so", "libtorch_cuda.so"]
    stubs += [] if stable else ["libc10.so", "libc10_cuda.so"]
    for stub in stubs:
        run([toolchain.host, "-shared", "-fPIC", "empty.cpp", "-o", stub], folder)
    for job in jobs:  # nvcc hands its arguments to a shell, so it isn't given the project's path
        shutil.copy(job.output, folder)
    runtime = toolchain.runtime_folder()
    command = [
        *toolchain.command,
        *("-shared", "--no-device-link", "-cudart=none", "-cudadevrt=none", "-o", "binary.so"),
        f"-Xlinker=--version-script={_SUPPORT}/exports.map,--strip-all,--no-as-needed",
        *(job.output.name for job in jobs),
        *("-L.", *([f"-L{runtime}"] if runtime else [])),
        *(f"-l:{name}" for name in (*stubs, f"libcudart.so.{toolchain.release[0]}")),
    ]
    run(command, folder, failure="The objects didn't link")
    if missing := unresolved_symbols(folder / "binary.so", stable=stable):
        headers = ", and use only torch/csrc/stable and torch/headeronly" if stable else ""
        raise KernelgenError(
            f"Nothing defines {', '.join(missing[:5])}, so the binary wouldn't load.",
            f"List every source in build.toml{headers}.",
        )
    binary = (folder / "binary.so").read_bytes()
    if too_new(folder / "binary.so"):
        # With an old sysroot only libstdc++ is too new, and that can be linked statically.
        with suppress(KernelgenError):
            run([*command, "-Xcompiler=-static-libstdc++"], folder)
            if not too_new(folder / "binary.so"):
                return (folder / "binary.so").read_bytes()
    return binary
