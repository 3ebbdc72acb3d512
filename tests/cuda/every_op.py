"""Every CUDA body in one package: compiled where there is a GPU, and emulated elsewhere."""

import json
import shutil
import subprocess
from pathlib import Path

import kernels
import torch

import kernelgen
from kernelgen.builder.nvcc import support_files
from kernelgen.builder.toolchain import find_nvcc, installed_torch
from kernelgen.builder.variant import ops_module, read_sources, with_metadata
from kernelgen.core.files import write_tree
from kernelgen.core.project import open_project
from kernelgen.render.bodies import bodies

EMULATOR = Path(__file__).with_name("emulator")
OPS = ("rms_norm", "layer_norm", "mlp", "norm_mlp", "starter")
BUILD_TOML = """
[general]
name = "every-op"
version = 1
license = "Apache-2.0"
backends = ["cuda"]

[torch]
stable-abi = "2.10"

[kernel.every_op]
language = "cpp-cuda"
src = {sources}
"""
EMULATED_BACKEND = b"AVAILABLE = INTERPRETED = True\nobstacle = lambda x: None\n"


def write_project(root):
    layers = f"from . import {', '.join(OPS)}\n"
    shipped = {path: text.encode() for path, text in bodies(layers, {}, "cuda").items()}
    package = {path: content for path, content in shipped.items() if path.endswith(".py")}
    package["__init__.py"] = layers.encode()
    native = {f"csrc/{Path(path).name}": shipped[path] for path in shipped if "/cuda/" in path}
    manifests = {
        "build.toml": BUILD_TOML.format(sources=json.dumps(list(native))).encode(),
        "kernelgen.toml": b'format = 1\nmodel = "qwen3"\nbackend = "cuda"\nkernel = []\n',
    }
    write_tree(root / "torch-ext/every_op", package)
    write_tree(root, native | manifests)
    return root


def load(root):
    if torch.cuda.is_available():
        kernelgen.build(root, arch="{}.{}".format(*torch.cuda.get_device_capability()))
    else:
        build_emulated(root)
    return kernels.get_local_kernel(root)


def build_emulated(root):
    project, folder = open_project(root), installed_torch().folder
    namespace = f"_{project.module}_emulated"
    write_tree(root, support_files())
    shutil.copy(EMULATOR / "tensor_core.cuh", root / "csrc")
    command = [
        *(find_nvcc(), "-x", "c++", "-std=c++17", "-shared", "-cudart=none", "-o", "emulated.so"),
        *("-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=-Bsymbolic"),
        *("-include", EMULATOR / "emulator.h", "-I.kernelgen", f"-I{folder}/include"),
        *("-DTORCH_TARGET_VERSION=0x020a000000000000", f"-DTORCH_EXTENSION_NAME={namespace}"),
        *sorted([*root.glob("csrc/*.cu"), *root.glob("*/*.cpp")]),
        *(f"-L{folder}/lib", "-ltorch_cpu"),
    ]
    subprocess.run(command, cwd=root, check=True)
    sources = read_sources(project)
    files = {
        **sources,
        "_support/backend.py": sources["_support/backend.py"] + EMULATED_BACKEND,
        "emulated.so": (root / "emulated.so").read_bytes(),
        "_ops.py": ops_module(namespace, "emulated.so"),
    }
    for device in ("cpu", "cuda"):  # the loader goes by Torch's build, not by the hardware
        variant = with_metadata(project, files, namespace, {"type": device})
        write_tree(root / f"build/torch-{device}", variant)
