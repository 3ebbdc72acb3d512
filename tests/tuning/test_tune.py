"""`tune` as a whole, under the interpreter."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loopback_hub import LoopbackHub
from tune_support import FATAL_WARPS, entries, tune_on_cpu
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app
from kernelgen.cli.tune import _report
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import import_without_bytecode

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="it has a clock for the CPU")
TINY = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 2}
RULE = "rms_norm.tuning.forward_settings"
RIGHT = {"BLOCK_ROWS": 64, "BLOCK_COLS": 64}
# By the clock, which counts programs, the rule's 32 rows lose to each forward candidate.
PLANTED = f"""
def forward_candidates(**_):
    return [
        {{"BLOCK_ROWS": 96, "BLOCK_COLS": 64}},  # no power of two, so it doesn't compile
        {{"BLOCK_ROWS": 128, "BLOCK_COLS": 32}},  # it leaves out half of each row
        {RIGHT},
    ]


def backward_candidates(**_):
    return [({{"BLOCK_ROWS": 8, "BLOCK_COLS": 64, "STAGES": 1, "num_warps": {FATAL_WARPS}}}, 1)]
"""
OTHER_CARD = '{"card": "Another", "code": "0", "rules": {}}\n'


@pytest.fixture
def project(rmsnorm_project, tmp_path):
    return Path(shutil.copytree(rmsnorm_project, tmp_path / "rmsnorm"))


@pytest.fixture(scope="module")
def tuned(rmsnorm_project, tmp_path_factory):
    root = Path(shutil.copytree(rmsnorm_project, tmp_path_factory.mktemp("tune") / "rmsnorm"))
    package = root / "torch-ext/rmsnorm"
    (root / "model-config.json").write_text(json.dumps(TINY))
    (package / "_support/norm_candidates.py").write_text(PLANTED)
    (package / "_tuned").mkdir()
    (package / "_tuned/another.json").write_text(OTHER_CARD)
    return tune_on_cpu(root, [("prefill", 1, 128), ("train", 1, 8)])


def searches(test):
    return pytest.mark.xdist_group("tune")(pytest.mark.thorough(interpreted(test)))


@searches
def test_the_fastest_right_setting_wins(tuned):
    (entry,) = (entry for entry in entries(tuned, RULE) if entry["for"]["rows"] == 128)
    assert entry["use"] == RIGHT
    assert tuned.workloads[0].by_table < tuned.workloads[0].by_rules
    assert "prefill 1x128" in _report(tuned) and "1 faster setting for" in _report(tuned)


@searches
def test_a_setting_that_crashes_is_left_out_and_the_search_goes_on(tuned):
    assert tuned.finished and [timed.failure for timed in tuned.workloads] == ["", ""]
    assert entries(tuned, "rms_norm.tuning.backward_settings") == [
        {"for": {"rows": 8, "width": 64}}
    ]


@searches
def test_the_tables_are_built_used_and_kept_by_an_update(tuned):
    root, before = tuned.table.parents[3], tuned.table.read_bytes()
    kernelgen.update(root)
    assert tuned.table.read_bytes() == before
    assert (root / "build/torch-cuda/_tuned" / tuned.table.name).read_bytes() == before
    assert (root / "build/torch-cuda/_tuned/another.json").read_text() == OTHER_CARD
    name = import_without_bytecode(open_package(root)).__name__
    settings = sys.modules[f"{name}.rms_norm.tuning"].forward_settings
    assert settings(100, 64) == RIGHT != settings(1000, 64)


@pytest.mark.slow
@interpreted
def test_a_pushed_package_finds_its_table(tuned, tmp_path):
    with LoopbackHub(tmp_path / "hf"):
        kernelgen.push("owner/tuned", tuned.table.parents[3])
        name = import_without_bytecode(open_package("owner/tuned", trust_remote_code=True)).__name__
    assert sys.modules[f"{name}.rms_norm.tuning"].forward_settings(128, 64) == RIGHT


@pytest.mark.thorough
def test_other_processes_compile_for_the_one_that_times(fusion_project, tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compiling_ahead.py")
    command = [sys.executable, script, open_package(fusion_project).root]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.stdout == "project_row\n", result.stderr


@pytest.mark.slow
@interpreted
def test_a_spent_budget_keeps_the_project_as_it_was(project):
    tuned = tune_on_cpu(project, [("prefill", 1, 8)], budget=1e-3)
    assert (tuned.finished, tuned.table) == (False, None)
    assert "The budget ran out" in _report(tuned)


@pytest.mark.slow
@interpreted
def test_a_candidate_that_crashes_the_host_is_found_among_the_others(project):
    (project / "model-config.json").write_text(json.dumps(TINY))
    (project / "torch-ext/rmsnorm/_support/norm_candidates.py").write_text(
        PLANTED.replace("96", "Fatal(96)")
        + "class Fatal(int):\n    __rfloordiv__ = lambda *_: __import__('os')._exit(139)\n"
    )
    (entry,) = entries(tune_on_cpu(project, [("prefill", 1, 128)]), RULE)
    assert entry["use"] == RIGHT


@pytest.mark.slow
@interpreted
def test_a_second_run_goes_on_from_the_table(project):
    (project / "model-config.json").write_text(json.dumps(TINY))
    (first,) = entries(tune_on_cpu(project, [("prefill", 1, 128)]), RULE)
    second = entries(tune_on_cpu(project, [("prefill", 1, 128), ("prefill", 1, 300)]), RULE)
    assert second[0] == first and [entry["for"]["rows"] for entry in second] == [128, 300]


@interpreted
def test_with_no_gpu_it_says_so(project):
    result = CliRunner().invoke(app, ["tune", str(project)])
    assert result.exit_code == 1 and "There is no GPU here" in result.output


@pytest.mark.parametrize("budget", ["0", "-5", "nan", "inf"])
def test_a_budget_has_to_be_a_time(budget):
    result = CliRunner().invoke(app, ["tune", "--budget", budget])
    assert result.exit_code == 2 and "The budget is" in result.output


def test_a_cuda_project_has_nothing_to_tune(project):
    manifest = project / "kernelgen.toml"
    manifest.write_text(manifest.read_text().replace('"triton"', '"cuda"'))
    with pytest.raises(kernelgen.UsageError, match="CUDA project, so there is nothing to tune"):
        kernelgen.tune(project)


def test_an_older_project_is_told_to_update(project):
    (project / "torch-ext/rmsnorm/_support/card_table.py").unlink()
    with pytest.raises(kernelgen.UsageError, match="kernelgen update"):
        kernelgen.tune(project)
