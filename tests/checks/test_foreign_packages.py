"""Packages that kernelgen didn't write: a folder of builds, with stateless kernels and no card."""

import json

import pytest
import torch
from loopback_hub import LoopbackHub

import kernelgen
from kernelgen.builder.variant import digest
from kernelgen.checks.runner import check_here
from kernelgen.core.card import Use, write_snippet
from kernelgen.core.files import read_tree, write_tree
from kernelgen.loading.package import open_package
from kernelgen.model import build_twin, resolve_model

LAYERS = """
import torch
import triton
import triton.language as tl
from torch import nn
from triton.language.extra.libdevice import rsqrt


@triton.autotune([triton.Config({"BLOCK": 1024}), triton.Config({"BLOCK": 2048})], key=["width"])
@triton.jit
def one_row(x_ptr, w_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    col = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + col
    x = tl.load(x_ptr + at, mask=col < width, other=0).to(tl.float32)
    y = x * rsqrt(tl.sum(x * x) / width + eps) * tl.load(w_ptr + col, mask=col < width)
    tl.store(y_ptr + at, y, mask=col < width)


class Norm(nn.Module):
    has_backward = False

    def forward(self, x):
        x, width = x.contiguous(), x.shape[-1]
        y = torch.empty_like(x)
        one_row[(x.numel() // width,)](x, self.weight, y, width, self.variance_epsilon)
        return y


class NormForGpus(nn.Module):
    def forward(self, x):
        if x.is_cuda:
            return Norm.forward(self, x)
        return nn.functional.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)


def turn(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Rope(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return turn(q, cos[:, None], sin[:, None]), turn(k, cos[:, None], sin[:, None])


class RopeForgetsKeys(nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return turn(q, cos[:, None], sin[:, None]), k


class LayerNorm(nn.Module):
    def forward(self, x):
        x = x - x.mean(-1, keepdim=True)
        return x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight + self.bias
"""
on_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="about a machine with no GPU")


def write_package(root, variant="torch-cuda", **changes):
    files = {"__init__.py": b"from . import layers\n", "layers.py": LAYERS.encode()}
    metadata = {
        "name": "theirs",
        "id": "_theirs_cuda_0a1b2c3",
        "version": 1,
        "license": "MIT",
        "python-depends": [],
        "backend": {"type": "cuda"},
        "digest": {"algorithm": "sha256", "files": digest(files)},
    }
    files["metadata.json"] = json.dumps(metadata | changes).encode()
    write_tree(root / "build" / variant, files)
    return root


def statuses(checks):
    return {check.name: check.status for check in checks}


@pytest.fixture
def theirs(tmp_path):
    return write_package(tmp_path / "theirs")


def test_it_needs_a_mapping(theirs):
    with pytest.raises(kernelgen.UsageError, match="--use"):
        kernelgen.check(theirs)


@pytest.mark.thorough
@on_cpu
def test_a_stateless_triton_kernel_for_gpus_is_checked_on_the_cpu(theirs):
    only = ["package", "kernel-ran", "logits", "train", "backward", "gpu-targets"]
    report = kernelgen.check(theirs, use=["RMSNorm=Norm"], only=only)
    assert report.ok, report
    assert [c.name for c in report.with_status("skipped")] == ["card", "backward"]
    assert report.checks[-1].detail == "Compiled for sm_80, sm_90, sm_120: one_row."


@on_cpu
def test_a_fall_back_that_is_right_proves_nothing(theirs):
    report = kernelgen.check(theirs, use=["RMSNorm=NormForGpus"], only=["kernel-ran", "logits"])
    assert statuses(report.checks) == {"kernel-ran": "skipped", "logits": "skipped"}


def test_a_function_with_several_tensors_in_and_out(theirs):
    right = kernelgen.check(theirs, use=["rotary_pos_emb=Rope"], only=["backward", "strides"])
    assert statuses(right.checks) == {"backward": "passed", "strides": "passed"}
    (wrong,) = kernelgen.check(
        theirs, use=["rotary_pos_emb=RopeForgetsKeys"], only=["forward"]
    ).checks
    assert "2x3 tokens" in wrong.detail and "The output 2 is off by" in wrong.detail
    assert wrong.detail.endswith("--use rotary_pos_emb=RopeForgetsKeys --only forward")


def test_a_registered_class_in_a_model_with_dropout_in_this_process(theirs):
    uses = (Use("LayerNorm", "LayerNorm", "torch.nn.LayerNorm"),)
    snippet = write_snippet(uses, repo_id="a/b", version=1, model="gpt2", auto_class="AutoModel")
    (theirs / "README.md").write_text(f"```python\n{snippet}```\nIt is off in train().")
    results = check_here(open_package(theirs), resolve_model("gpt2"))
    assert [c.name for c in results if c.status != "passed"] == ["real-weights"], results


def test_real_weights_are_used_when_a_checkpoint_is_named(theirs, tmp_path):
    build_twin(resolve_model("llama")).model.save_pretrained(tmp_path / "model")
    options = {"model": str(tmp_path / "model"), "only": ["real-weights"]}
    assert statuses(kernelgen.check(theirs, use=["rotary_pos_emb=Rope"], **options).checks) == {
        "real-weights": "passed"
    }
    assert not kernelgen.check(theirs, use=["rotary_pos_emb=RopeForgetsKeys"], **options).ok


def test_a_head_that_the_checkpoint_lacks_is_the_same_in_both_models(theirs, tmp_path):
    model = build_twin(resolve_model("llama")).model
    model.save_pretrained(tmp_path / "model", state_dict=model.model.state_dict(prefix="model."))
    options = {"model": str(tmp_path / "model"), "only": ["real-weights"]}
    assert statuses(kernelgen.check(theirs, use=["rotary_pos_emb=Rope"], **options).checks) == {
        "real-weights": "passed"
    }
    assert not kernelgen.check(theirs, use=["rotary_pos_emb=RopeForgetsKeys"], **options).ok


def test_a_binary_for_another_machine_is_skipped(tmp_path):
    root = write_package(tmp_path, "torch24-cxx11-cu118-aarch64-linux")
    (result,) = kernelgen.check(root, use=["RMSNorm=Norm"], only=["logits"]).checks
    assert result.status == "skipped" and "no variant that loads" in result.detail


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"id": "theirs"}, "ends in a hash"),
        ({"name": "Theirs!"}, "can't read"),
        ({"python-depends": ["triton"]}, "refuses triton"),
        ({"backend": {"type": "rocm"}}, "says that it is for rocm"),
    ],
)
def test_bad_metadata(tmp_path, changes, message):
    (result,) = kernelgen.check(write_package(tmp_path, **changes), only=["metadata"]).checks
    assert result.status == "failed" and message in result.detail


def test_a_build_that_was_edited_by_hand(theirs):
    write_tree(theirs / "build/torch-cuda", {"layers.py": b"", "notes.txt": b""})
    (result,) = kernelgen.check(theirs, only=["digest"]).checks
    assert "layers.py has changed" in result.detail and "notes.txt isn't in" in result.detail


def test_a_repo_is_checked_only_with_trust(theirs, tmp_path):
    with LoopbackHub(tmp_path / "hf") as hub:
        hub.create("owner/theirs")
        hub.put("owner/theirs", "v1", read_tree(theirs))
        options = {"use": ["RMSNorm=Norm"], "only": ["digest", "logits"]}
        with pytest.raises(kernelgen.UsageError, match="--trust-remote-code"):
            kernelgen.check("owner/theirs", **options)
        report = kernelgen.check("owner/theirs", trust_remote_code=True, **options)
    assert statuses(report.checks) == {"digest": "passed", "logits": "passed"}


@on_cpu
def test_beside_a_binary_that_cant_run_here_the_fall_back_proves_nothing(tmp_path):
    write_package(tmp_path, "torch-cpu", id="_theirs_cpu_0a1b2c3", backend={"type": "cpu"})
    write_package(tmp_path, binary := "torch-stable-abi210-cu130-x86_64-linux")
    (tmp_path / "build" / binary / "_theirs.so").touch()
    only = ["kernel-ran", "logits", "forward", "launches"]
    report = kernelgen.check(tmp_path, use=["rotary_pos_emb=Rope"], only=only)
    assert all(c.status == "skipped" and "CUDA code needs a GPU" in c.detail for c in report.checks)
    assert not kernelgen.check(tmp_path, use=["rotary_pos_emb=RopeForgetsKeys"], only=only).ok
