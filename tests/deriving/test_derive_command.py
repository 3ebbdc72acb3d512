import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app
from kernelgen.core.files import read_tree

OP = "torch-ext/my_op/my_op"


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def own_tests_pass(root):
    subprocess.run([sys.executable, "-m", "pytest", "-q"], cwd=root, check=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return kernelgen.new("my-op", replaces="MLP", out=tmp_path_factory.mktemp("derived")).root


@pytest.fixture
def root(written, tmp_path):
    return shutil.copytree(written, tmp_path / "my-op")


def test_new_maths_gives_new_kernels_and_a_hand_edit_needs_force(root):
    reference, kernel, tuning = (root / OP / f"{n}.py" for n in ("reference", "kernel", "tuning"))
    assert "already" in cli("derive", root)
    edit(tuning, "warps=", "warps=2 * ")
    edit(reference, "F.silu(", "torch.tanh(")
    before = read_tree(root)
    assert "Would write" in cli("derive", root, "--dry-run")
    assert read_tree(root) == before
    assert kernelgen.derive(root, op=" My-Op").written == (f"{OP}/kernel.py",)
    assert "maths.tanh(gate)" in kernel.read_text() and "2 * " in tuning.read_text()

    edit(kernel, "import torch\n", "import torch  # mine\n")
    assert not kernelgen.derive(root).written
    edit(reference, "torch.tanh(", "torch.erf(")
    before = read_tree(root)
    assert "--force" in cli("derive", root, status=2)
    assert read_tree(root) == before
    cli("derive", root, "--force")
    assert "tl.erf(gate)" in kernel.read_text() and "mine" not in kernel.read_text()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("F.silu(gate)", "gate.cumsum(-1)", "`cumsum` is a scan"),
        ("F.silu(gate)", "F.silo(gate)", "fails on its own `example()`"),
        ("F.silu(gate)", "F.silu(gate", "reference.py"),
        ("F.silu(gate)", "gate.log()", "isn't finite"),
        ("def example(", "def sample(", "`example()`"),
    ],
)
def test_a_reference_that_cant_be_derived_changes_nothing(root, old, new, message):
    edit(root / OP / "reference.py", old, new)
    before = read_tree(root)
    with pytest.raises(kernelgen.KernelgenError) as raised:
        kernelgen.derive(root)
    assert message in str(raised.value)
    assert read_tree(root) == before


def test_line_endings_are_no_edit_and_a_wrong_op_is_named(root):
    for path in (root / OP).glob("*.py"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert not kernelgen.derive(root).written
    assert "Did you mean my_op?" in cli("derive", root, "--op", "my_po", status=2)


@pytest.mark.thorough
def test_a_new_argument_is_reported_and_an_update_keeps_the_derived_kernel(root):
    reference = root / OP / "reference.py"
    edit(reference, "up: Tensor)", "up: Tensor, limit: float = 30.0)")
    edit(reference, "F.silu(gate)", "F.silu(gate.clamp(max=limit))")
    assert "adapt its call" in cli("derive", root)
    before = read_tree(root)
    assert kernelgen.update(root).ok
    assert read_tree(root) == before


@pytest.mark.thorough
def test_a_blank_has_the_real_signature_and_can_be_derived_later(tmp_path):
    output = cli("new", "my-op", "--replaces", "RMSNorm", "--blank", "--out", tmp_path)
    assert "until you write the kernel" in output
    kernel = tmp_path / OP / "kernel.py"
    assert all(
        word in kernel.read_text() for word in ("weight_ptr", "variance_epsilon", "goes here")
    )
    assert "rsqrt" in (tmp_path / OP / "reference.py").read_text()
    own_tests_pass(tmp_path)
    cli("derive", tmp_path)
    assert "tl.rsqrt" in kernel.read_text()
    kernelgen.new("my-mlp", replaces="MLP", out=tmp_path)  # it needs the same support files


@pytest.mark.parametrize(
    ("replaces", "model", "blank"),
    [
        pytest.param("BloomGelu", "bloom", False, marks=pytest.mark.slow),
        pytest.param("Experts", "qwen3_moe", False, marks=pytest.mark.slow),
        pytest.param("TopKRouter", "qwen3_moe", True, marks=pytest.mark.slow),
        pytest.param("RMSNormGated", "bamba", True, marks=pytest.mark.slow),
        pytest.param("XIELUActivation", "apertus", True, marks=pytest.mark.slow),
    ],
)
def test_a_scaffold_passes_every_check(replaces, model, blank, tmp_path):
    kernelgen.new("my-op", replaces=replaces, model=model, blank=blank, out=tmp_path)
    assert "your maths goes here" in (tmp_path / OP / "kernel.py").read_text()
    assert not [(r.name, r.detail) for r in kernelgen.check(tmp_path).with_status("failed")]
    own_tests_pass(tmp_path)
