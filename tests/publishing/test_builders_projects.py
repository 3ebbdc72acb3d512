"""A kernel-builder source project is built, checked and published with no file of ours in it."""

import platform
import shutil

import pytest
import torch
from kernels import get_local_kernel
from transformers import LlamaConfig

import kernelgen
from kernelgen import KernelgenError, UsageError
from kernelgen.builder.toolchain import find_nvcc, find_toolchain, installed_torch
from kernelgen.checks.runner import check_here
from kernelgen.core.card import Use, read_uses
from kernelgen.core.files import read_tree, write_tree
from kernelgen.loading.package import open_package
from kernelgen.model import resolve_model

GENERAL = '[general]\nname = "their-mlp"\nversion = 3\nlicense = "BSD-2-Clause"\n'
PYTHON = GENERAL + 'backends = ["cuda", "rocm"]\n[torch-noarch]\n[kernel]\n'
COMPILED = GENERAL + (
    'backends = ["cuda", "metal"]\n[torch]\nsrc = ["torch-ext/binding.cpp"]\n'
    '[kernel.apple]\nbackend = "metal"\ndepends = ["torch"]\nsrc = ["apple.mm"]\n'
    '[kernel.fill]\nbackend = "cuda"\ndepends = ["torch"]\nsrc = ["fill.cu"]\n'
)
CARD = """---
library_name: kernels
{% if license %}license: {{ license }}
{% endif %}---
{{ repo_id }} has {{ layers | join(" and ") }}.
"""
LAYERS = """from torch import nn
from ..function import Function

class Gated(nn.Module):
    bias: nn.Parameter | None

    def forward(self, x):
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))
"""
BINDING = """#include <torch/library.h>
#include "registration.h"
TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) { ops.def("answer", [] { return int64_t{42}; }); }
REGISTER_EXTENSION(TORCH_EXTENSION_NAME)
"""
PACKAGE = "torch-ext/their_mlp"
MLP = "transformers.models.llama.modeling_llama.LlamaMLP"


def write(root, files):
    write_tree(root, {name: text.encode() for name, text in files.items()})
    return root


@pytest.fixture
def root(tmp_path):
    files = {
        "build.toml": PYTHON,
        "CARD.md": CARD,
        f"{PACKAGE}/__init__.py": "import packaging\nfrom . import layers\n",
        f"{PACKAGE}/layers/__init__.py": LAYERS,
        f"{PACKAGE}/function.py": "class Function:\n    def forward(ctx, x): ...\n",
    }
    return write(tmp_path / "theirs", files)


@pytest.fixture
def compiled(root):
    files = {
        "build.toml": COMPILED,
        "torch-ext/binding.cpp": BINDING,
        "fill.cu": "#include <c10/cuda/CUDAMacros.h>\n__global__ void fill(int* y) { *y = 1; }\n",
        f"{PACKAGE}/__init__.py": "from ._ops import ops\n",
    }
    return write(root, files)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 128}
    LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=2).save_pretrained(folder)
    return str(folder)


def checked(root, model, name, *use):
    (result,) = check_here(open_package(root, use=use), resolve_model(model), only=[name])
    return result


def test_a_build_adds_nothing_but_its_variants(root, monkeypatch):
    before = read_tree(root)
    monkeypatch.chdir(root / PACKAGE)
    assert kernelgen.build().variants == ("torch-cuda", "torch-rocm")
    shutil.rmtree(root / "build")
    assert read_tree(root) == before


@pytest.mark.parametrize("command", [kernelgen.check, lambda root: kernelgen.push("owner/a", root)])
def test_without_a_mapping_the_layers_are_listed(root, command):
    with pytest.raises(UsageError, match=r"(?s)--use .*has Gated\."):
        command(root)


def test_update_says_which_commands_take_it(root):
    with pytest.raises(UsageError, match="is a kernel-builder project"):
        kernelgen.update(root)


def test_a_class_with_no_layer_name_gets_the_key_to_type(root, model):
    assert f"--use {MLP}=" in checked(root, model, "mapping", "LlamaMLP=Gated").detail
    assert checked(root, model, "mapping", f"{MLP}=Gated").status == "passed"


@pytest.mark.parametrize(
    ("name", "file", "code", "status"),
    [
        ("imports", "unused.py", "import yaml", "skipped"),
        ("imports", "__init__.py", "def late():\n    import yaml", "skipped"),
        ("imports", "layers/__init__.py", "import yaml", "failed"),
        ("imports", "unused.py", "import packaging", "passed"),
        ("python39", "unused.py", "", "skipped"),
        ("python39", "unused.py", "try: pass\nexcept* OSError: pass", "failed"),
    ],
)
def test_only_what_would_harm_a_user_fails(root, model, name, file, code, status):
    write(root, {f"{PACKAGE}/{file}": code})
    assert checked(root, model, name).status == status


@pytest.mark.thorough
def test_push_checks_the_mapping_and_adds_it_to_their_card(hub, said, root, model):
    write(root, {f"{PACKAGE}/layers/__init__.py": LAYERS.replace("silu", "relu")})
    with pytest.raises(KernelgenError, match=rf"Replay: .* --use {MLP}=Gated --only logits"):
        kernelgen.push("owner/their-mlp", root, model=model, use=[f"{MLP}=Gated"])
    assert not hub.repos

    write(root, {f"{PACKAGE}/layers/__init__.py": LAYERS})
    pushed = kernelgen.push("owner/their-mlp", root, model=model, use=[f"{MLP}=Gated"])
    card = hub.repo("owner/their-mlp").commits[pushed.commit]["README.md"].decode()
    assert 'license: "bsd-2-clause"' in card and "owner/their-mlp has Gated." in card
    assert read_uses(card) == (Use("LlamaMLP", "Gated", MLP),)
    assert "is off in train()" in card
    assert (root / "CARD.md").read_text() == CARD
    assert ("none is for this machine" in said.text) != torch.cuda.is_available()


@pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[torch]", '[general.cuda]\nminver = "99.1"\n[torch]', "`minver` .*\n.*This is CUDA"),
        ("[torch]", '[torch]\nmaxver = "2.9"', "`maxver` .*\n.*This is Torch"),
        ("[kernel.fill]", '[kernel.fill]\ncuda-minver = "new"', "Write a version"),
        ('"torch"]\nsrc = ["fill', '"cutlass_4_0"]\nsrc = ["fill', "with kernel-builder"),
        ('backend = "cuda"', 'backend = "rocm"', "has no CUDA kernel"),
    ],
)
def test_what_cant_be_compiled_here_is_explained(compiled, old, new, message):
    write(compiled, {"build.toml": COMPILED.replace(old, new)})
    with pytest.raises(UsageError, match=message):
        kernelgen.build(compiled)


@pytest.mark.thorough
@pytest.mark.skipif(find_nvcc() is None, reason="needs nvcc")
def test_the_ordinary_abi_gives_a_binary_for_this_torch(said, compiled):
    write(compiled, {"build.toml": COMPILED.replace("[torch]", '[torch]\nminver = "2.9"')})
    (variant,) = kernelgen.build(compiled, arch="sm_90").variants
    version = "{}{}".format(*installed_torch().release)
    assert variant == f"torch{version}-cxx11-{find_toolchain().cuda}-{platform.machine()}-linux"
    assert "serves Torch" in said.text and "build it for metal" in said.text
    built = read_tree(compiled / "build")
    assert open_package(compiled).project and read_tree(compiled / "build") == built
    if torch.cuda.is_available():
        assert get_local_kernel(compiled).ops.answer() == 42
