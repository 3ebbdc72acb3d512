"""Projects with next to nothing in them, so that a test pays for the build alone."""

import json

from kernelgen.core.files import write_tree
from kernelgen.core.paths import PACKAGE_TEMPLATE

GENERAL = '[general]\nname = "small-one"\nversion = 2\nedition = 6\nlicense = "MIT"\n'
CUDA_TABLES = """backends = ["cuda"]

[torch]
src = ["csrc/binding.cpp", "csrc/binding.h"]
stable-abi = { cuda = "2.10" }

[kernel.small]
language = "cpp-cuda"
depends = ["torch"]
cuda-capabilities = ["9.0"]
src = ["csrc/fill.cu", "csrc/value.cuh", "csrc/host.cpp"]
"""
PACKAGE = "torch-ext/small_one"


def write(root, files):
    write_tree(root, {name: text.encode() for name, text in files.items()})
    return root


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def metadata(root, variant="torch-stable-abi*"):
    (path,) = root.glob(f"build/{variant}/metadata.json")
    return json.loads(path.read_text())


def _project(root, backend, tables, files):
    shared = {
        "kernelgen.toml": f'format = 1\nmodel = "qwen3"\nbackend = "{backend}"\nkernel = []\n',
        "build.toml": GENERAL + tables,
        f"{PACKAGE}/__init__.py": "from . import _ops\nfrom .inner.answer import ANSWER\n",
        f"{PACKAGE}/inner/answer.py": '"""Naïve."""\n\nANSWER = 1\n',
    }
    return write(root, shared | files)


def triton_project(root):
    tables = 'backends = ["cpu", "cuda", "rocm", "metal"]\n\n[torch-noarch]\n'
    return _project(root, "triton", tables, {})


def cuda_project(root):
    files = {
        "csrc/binding.cpp": (PACKAGE_TEMPLATE / "_support/cuda/binding.cpp").read_text(),
        "csrc/binding.h": (PACKAGE_TEMPLATE / "_support/cuda/binding.h").read_text(),
        "csrc/value.cuh": "constexpr int kValue = 1;\n",
        "csrc/fill.cu": '#include "value.cuh"\n__global__ void fill(int* y) { *y = kValue; }\n',
        "csrc/host.cpp": "int host() { return 0; }\n",
    }
    return _project(root, "cuda", CUDA_TABLES, files)
