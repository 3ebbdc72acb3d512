"""A kernel that hangs, crashes or prints, and the command around it."""

import json
import subprocess
import sys

import pytest
from faults import at_top, edited, in_forward
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app

ONE_TOKEN = "if hidden_states.shape[1] == 1:"


def run_cli(*args):
    return CliRunner().invoke(app, ["check", *map(str, args)], catch_exceptions=False)


def test_a_crash_fails_its_check_and_the_rest_go_on(rmsnorm_project, tmp_path):
    edits = [at_top("import ctypes"), in_forward(ONE_TOKEN, "    ctypes.string_at(0)")]
    report = kernelgen.check(edited(rmsnorm_project, tmp_path, edits), only=["decode", "sharded"])
    crashed, after = report.checks
    assert (crashed.status, after.status) == ("failed", "passed")
    assert "4 steps after 4 tokens" in crashed.detail and "Segmentation fault" in crashed.detail
    assert "At torch-ext/rmsnorm/layers.py:" in crashed.detail


def test_hangs_fail_at_the_time_limit_and_are_not_waited_for_again_and_again(
    rmsnorm_project, tmp_path
):
    project = edited(rmsnorm_project, tmp_path, [at_top("import time\ntime.sleep(1000)")])
    report = kernelgen.check(project, only=["standalone", "rules", "card", "logits"], timeout=1)
    assert [c.status for c in report.checks] == ["skipped", "failed", "failed", "failed"]
    assert "time limit of 1 s" in report.checks[1].detail
    assert report.checks[1].detail.endswith("--timeout 1 --only rules")


def test_one_fault_in_shared_set_up_is_reported_once(rmsnorm_project, tmp_path):
    project = edited(rmsnorm_project, tmp_path, [at_top("raise SystemExit('no')")])
    first, second = kernelgen.check(project, only=["rules", "logits"]).checks
    assert first.status == "failed" and "SystemExit: no" in first.detail
    assert (second.status, second.detail) == ("skipped", "It can't run until `rules` passes.")


def test_json_is_all_of_stdout_even_if_the_package_prints(rmsnorm_project, tmp_path):
    project = edited(rmsnorm_project, tmp_path, [at_top("print('hello')")])
    result = run_cli(project, "--only", " Rules, real_weights", "--json")
    printed = json.loads(result.stdout)
    assert result.exit_code == 0 and printed.keys() == {"ok", "checks"} and printed["ok"] is True
    assert [list(check) for check in printed["checks"]] == [["name", "status", "detail"]] * 2
    assert [check["status"] for check in printed["checks"]] == ["passed", "skipped"]


def test_the_summary_says_what_failed_and_what_was_not_run(rmsnorm_project, tmp_path):
    project = edited(rmsnorm_project, tmp_path, [at_top("import numpy")])
    result = run_cli(project, "--only", "imports", "--only", "digest", "--only", "real-weights")
    assert result.exit_code == 1
    assert "1 passed, 1 failed, 1 skipped" in result.stdout
    assert result.stdout.endswith("Not run, so not proven: real-weights.\nFailed: imports.\n")


@pytest.mark.parametrize(
    "args, message",
    [
        (["--only", "logit"], "Did you mean logits?"),
        (["--with", "teleport"], "There is no check 'teleport'."),
        (["--timeout", "0"], "The time limit can't be 0 s."),
        (["--timeout", "nan"], "The time limit can't be nan s."),
        (["--seed", "-1"], "The seed can't be -1."),
        (["--use", "RMSNorm"], "Can't read --use"),
        (["--model", "./nowhere"], "There is no file or folder ./nowhere."),
    ],
)
def test_a_bad_request_exits_2(rmsnorm_project, args, message):
    result = run_cli(rmsnorm_project, *args)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr


def test_the_parent_never_imports_torch(rmsnorm_project):
    script = (
        "import sys, kernelgen; assert kernelgen.check(sys.argv[1], only=['rules']).ok;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script, rmsnorm_project], check=True)


def test_waiting_for_the_parent_to_read_isnt_a_hang():
    script = (
        "import time\n"
        "from kernelgen.checks.worker import _announce\n"
        "for send, timed in ((print, True), (lambda step: time.sleep(1), False)):\n"
        "    _announce(send, 0.5, None, timed)\n"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
