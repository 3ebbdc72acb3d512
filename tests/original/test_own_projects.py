import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from bench_support import Cpu, failures
from kernels import get_local_kernel
from loopback_hub import LoopbackHub
from own_code import FUNCTION, VARIED, source, write

import kernelgen
from kernelgen.benchmark import gpu, race, saved
from kernelgen.core.project import open_project
from kernelgen.loading.original import load_example
from kernelgen.publishing.compatibility import breaks
from kernelgen.publishing.interface import read_interface

pytestmark = pytest.mark.thorough

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def project(block_project, tmp_path):
    return shutil.copytree(
        block_project, tmp_path / "clone", ignore=shutil.ignore_patterns("build")
    )


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def failed(report):
    return {result.name: result.detail for result in report.with_status("failed")}


def test_a_class_and_a_function_pass_every_check_and_their_own_tests(project, tmp_path):
    kernelgen.new(
        "second",
        from_=write(tmp_path / "source", FUNCTION).replace(":Model", ":fused"),
        out=project,
    )
    report = kernelgen.check(project)
    assert failed(report) == {}
    skipped = {result.name for result in report.with_status("skipped")}
    assert skipped <= {"sizes", "bfloat16", "cuda-graph", "streams"}
    assert "logits" not in {result.name for result in report.checks}
    assert "model of Transformers" in kernelgen.check(project, only=["logits"]).checks[0].detail
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-k", "dtype0"], cwd=project, check=True)
    assert kernelgen.update(project).diff == ""

    with LoopbackHub(tmp_path / "hf") as hub:
        with patch("kernelgen.checks.check", return_value=report):  # which has just run
            pushed = kernelgen.push("owner/fast", project)
        assert not any("original" in name.split("/") for name in hub.files("owner/fast", "v1"))
        theirs = kernelgen.check("owner/fast", only=["card", "forward"], trust_remote_code=True)
    assert pushed.snippet.count('"owner/fast", version=1') == 3
    assert [result.status for result in theirs.checks] == ["passed", "skipped"]


def test_the_original_is_the_oracle_and_update_follows_it(project):
    def interface():
        sources = project / "torch-ext/fast"
        return read_interface(
            lambda n: (sources / n).read_bytes() if (sources / n).exists() else None
        )

    edit(project / "torch-ext/fast/fast/reference.py", "0.25", "0.26")
    kernelgen.derive(project)
    assert {"forward", "train"} <= failed(
        kernelgen.check(project, only=["forward", "train"])
    ).keys()
    edit(project / "torch-ext/fast/fast/reference.py", "0.26", "0.25")
    kernelgen.derive(project)

    before = interface()
    edit(project / "original/Fast/helpers.py", "torch.sigmoid", "torch.tanh")
    assert "has changed" in "".join(failed(kernelgen.check(project, only=["kernel-ran"])).values())
    updated = kernelgen.update(project)
    assert (updated.fault, updated.conflicts, updated.same_version) == (None, (), False)
    assert "another gate.swish" in next(breaks(before, interface()))
    assert failed(kernelgen.check(project, only=["kernel-ran", "forward"])) == {}


def test_a_fault_where_the_example_has_no_values_is_found(tmp_path):
    """Its inputs are between 0 and 1, where this code gives only zeros."""
    code = source("def Model(x):\n    return (x - 2).relu() * 3", inputs="[torch.rand(8, 16)]")
    root = kernelgen.new("dead", from_=write(tmp_path, code), out=tmp_path / "dead").root
    edit(root / "torch-ext/dead/dead/reference.py", "* 3", "* 4")
    kernelgen.derive(root)
    assert "forward" in failed(kernelgen.check(root, only=["forward"]))


IN_CI = {
    "super",
    "a batch norm",
    "a sequential child",
    "a dict of results",
    "in place",
    "noise",
    "a logarithm",
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in IN_CI else [pytest.mark.slow]) for n in VARIED]
)
def test_varied_code_gets_a_kernel(name, tmp_path):
    root = kernelgen.new("fast", from_=write(tmp_path, VARIED[name]), out=tmp_path / "fast").root
    assert open_project(root).kernels[0].recipe == (
        "custom" if name == "no gradient" else "derived"
    )
    report = kernelgen.check(root, only=["model", "coverage"] if name in IN_CI else ())
    assert failed(report) == {}
    proved = {"kernel-ran", "train", *["coverage"] * (name in IN_CI)}
    assert proved <= {result.name for result in report.with_status("passed")}


@pytest.mark.parametrize("options", [{"blank": True}, {"backend": "cuda"}], ids=["blank", "cuda"])
def test_a_scaffold_for_a_function_carries_its_helpers(options, tmp_path):
    typed = write(tmp_path, FUNCTION).replace(":Model", ":fused")
    root = kernelgen.new("fast", from_=typed, out=tmp_path / "fast", **options).root
    assert open_project(root).kernels[0].recipe == "custom"
    assert (root / "csrc/fast.cu").exists() == ("backend" in options)
    assert "def ranked(" in (root / "torch-ext/fast/layers.py").read_text()


def test_bench_and_load_example_use_the_examples_sizes(tmp_path, monkeypatch):
    root = kernelgen.new("fast", from_=write(tmp_path, VARIED["super"]), out=tmp_path / "fast").root
    kernel, stock = (load_example(root, DEVICE, kernels=flag) for flag in (True, False))
    assert kernel.args[0].shape == (4, 6, 16) and "forward" not in vars(stock.module)
    assert kernel.module.forward.__qualname__ == "Fast.forward"
    torch.testing.assert_close(kernel.module(*kernel.args), stock.module(*stock.args))

    if DEVICE == "cpu":  # the references stand in, as the interpreter has no bfloat16
        monkeypatch.setattr(get_local_kernel(root)._support.backend, "INTERPRETED", False)
        monkeypatch.setattr(gpu, "find_gpu", Cpu)
    monkeypatch.setattr(race, "MOST_ROUNDS", 2)
    monkeypatch.setattr(saved, "save_chart", lambda project, results: project.root)
    results = kernelgen.bench(root, peers=["eager"])
    assert failures(results) == {}
    assert [case.title for case in results.cases] == ["Fast 4x6x16", "Fast 4x6x16+backward"]
    assert all(case.best("wall", "kernel") for case in results.cases)
    assert kernelgen.bench(root, shapes=["9"], peers=["eager"]).cases[0].shape == "9x6x16"


def test_the_two_kinds_of_project_stay_apart(project, rmsnorm_project, tmp_path):
    typed = write(tmp_path, VARIED["inherited"])
    for name, options, message in [
        ("rmsnorm", {"out": project}, "code that --from named"),
        ("other", {"out": rmsnorm_project, "from_": typed}, "a model of Transformers"),
        ("other", {"out": project, "from_": typed}, "both replace Model"),
        ("fast", {"out": project, "from_": typed}, "named fast already"),
    ]:
        with pytest.raises(kernelgen.UsageError, match=message):
            kernelgen.new(name, **options)
    for command in (kernelgen.check, kernelgen.update, kernelgen.bench):
        with pytest.raises(kernelgen.UsageError, match="Leave out --model"):
            command(project, model="qwen3")


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
def test_a_container_that_has_changed_runs_as_it_is(tmp_path, imported):
    code = VARIED["a sequential child"]
    root = kernelgen.new("fast", from_=write(tmp_path / "source", code), out=tmp_path / "fast").root
    x = torch.randn(3, 16, device=DEVICE)
    for change in (
        lambda net: net.append(torch.nn.Tanh()),
        lambda net: net.__setitem__(2, torch.nn.ReLU()),
        lambda net: net.register_forward_hook(lambda module, args, output: -output),
    ):
        module = imported(code).Model(16).to(DEVICE).eval()
        change(module.net)
        wanted = module(x)
        torch.testing.assert_close(kernelgen.kernelize(module, kernel=root)(x), wanted)
