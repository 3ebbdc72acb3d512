"""What `optimize` and `check` show, and when real weights are tried."""

import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from huggingface_hub import constants
from typer.testing import CliRunner

from kernelgen.benchmark.results import Case, Figure, Results, Spread
from kernelgen.checks import CheckResult, Report
from kernelgen.checks.harness.verdict import Failed, failing_as
from kernelgen.cli import app
from kernelgen.cli.check import show_report
from kernelgen.cli.outcome import show_outcome
from kernelgen.loading.package import Package
from kernelgen.workflows.optimize import Optimized
from kernelgen.workflows.weights import is_at_hand

LOGITS = CheckResult("logits", "passed", "18 cases at width 64")
NO_GPU = (
    CheckResult("bfloat16", "skipped", "It needs a GPU: the interpreter is unreliable."),
    CheckResult("streams", "skipped", "It needs a GPU."),
)


@pytest.fixture
def screen(rmsnorm_project, monkeypatch, capsys):
    monkeypatch.chdir(rmsnorm_project.parent)
    monkeypatch.setenv("COLUMNS", "80")

    def show(*checks, speed=None, dropped=None):
        report = Report(checks, "a/model", "the CPU", {})
        result = Optimized(rmsnorm_project, ("RMSNorm",), dropped or {}, "", report, speed)
        show_outcome(result)
        return capsys.readouterr().out

    return show


def case(subject, stock, kernel, failure=""):
    figures = (
        Figure("stock", "stock", wall=Spread(stock, stock, stock)),
        Figure("kernel", "kernel", wall=kernel and Spread(kernel, kernel, kernel), failure=failure),
    )
    return Case(subject, "4x8", True, "wall", figures=figures)


def test_without_a_gpu_the_screen_says_what_is_left_to_prove(screen):
    assert screen(LOGITS, *NO_GPU).splitlines() == [
        "Wrote       rmsnorm, for a/model",
        "            CustomRMSNorm (rmsnorm)",
        "            rmsnorm/CARD.md has the snippet that loads it.",
        "Proved      1 of 3 checks, on the CPU.",
        "            With random weights, as stock: logits.",
        "Not proved  bfloat16, streams: It needs a GPU.",
        "Speed       Not timed: there is no GPU.",
        "Next        kernelgen bench rmsnorm  # on a GPU",
        "            kernelgen push OWNER/REPO rmsnorm",
    ]


def test_a_failure_is_shown_whole_and_publishing_isnt_offered(screen):
    replay = f"Replay: kernelgen check {'long/' * 20} --only decode"
    shown = screen(CheckResult("decode", "failed", f"Off by 1.3.\n{replay}"))
    assert "Failed      decode: Off by 1.3.\n" in shown and replay in shown
    assert "push" not in shown and "generation" not in shown


def test_losses_and_failed_timings_are_shown_beside_the_wins(screen):
    cases = (case("generate", 20, 10), case("prefill", 9, 10), case("train", 9, None, "wrong loss"))
    speed = Results(False, "", "a/model", "a card", {}, cases, ())
    shown = screen(LOGITS, speed=speed, dropped={"Rope": "0.90x stock"})
    for text in ("generate 4x8: 2.00x", "prefill 4x8: 0.90x", "train 4x8 failed: wrong loss"):
        assert text in shown
    assert "Left out    Rope: 0.90x stock" in shown and "push" not in shown


def test_check_details_a_pass_only_when_asked(rmsnorm_project):
    command = ["check", str(rmsnorm_project), "--only", "digest,real-weights"]
    short, long = (CliRunner().invoke(app, command + more).stdout for more in ([], ["--verbose"]))
    assert "files match" in long and "files match" not in short
    assert all(
        "skipped  real-weights" in out and "1 passed, 1 skipped" in out for out in (short, long)
    )


def test_check_gives_a_reason_once_and_failures_last(capsys):
    faults = {"decode": "Off by 1.3.", "values": "No gradient.", "repeat": "No gradient."}
    failed = [
        CheckResult(name, "failed", f"A case of {name}\n{fault}\nLikely cause: x\nReplay: {name}")
        for name, fault in faults.items()
    ]
    show_report(Report((LOGITS, *failed, *NO_GPU), "a/model", "the CPU", {}), verbose=False)
    lines = capsys.readouterr().out.partition("\n\n")[0].splitlines()
    assert [line for line in lines if not re.search("Likely|Replay", line)] == [
        "skipped  bfloat16  It needs a GPU.",
        "                   So too: streams.",
        "failed   decode    A case of decode",
        "                   Off by 1.3.",
        "failed   values    A case of values",
        "                   No gradient.",
        "                   So too: repeat.",
    ]


def test_a_full_gpu_isnt_blamed_on_the_mapping(tmp_path):
    with pytest.raises(Failed) as caught, failing_as("the mapping.", Package(tmp_path, ())):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
    assert "the GPU is full" in caught.value.cause


def test_a_terminal_gets_a_bar_that_fills_and_keeps_warnings():
    program = """
import logging
from kernelgen.cli.progress import progress_bar, show_log
show_log()
log = logging.getLogger("kernelgen.checks")
with progress_bar():
    log.info("An earlier step")
    log.warning("Mind [this]")
    log.debug("Checking logits", extra={"progress": (1, 2)})
"""
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"}
    subprocess.run([sys.executable, "-c", program], stderr=theirs, env=environment, check=True)
    os.close(theirs)
    shown = b""
    with suppress(OSError), os.fdopen(ours, "rb", 0) as terminal:  # it ends with EIO
        while chunk := terminal.read(4096):
            shown += chunk
    last = shown.decode().rpartition("\x1b[2K")[0].rpartition("\x1b[2K")[2]
    assert "Checking logits" in last and last.count("━") == 10
    assert "Mind [this]" in shown.decode() and "An earlier step\r\n" not in shown.decode()


def test_hub_weights_are_at_hand_only_when_every_shard_is_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshot = tmp_path / "models--a--model/snapshots/0123"
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text("0123")
    index = json.dumps({"weight_map": {"x": "1.safetensors", "y": "2.safetensors"}})
    for name in ("config.json", "model.safetensors.index.json", "1.safetensors", "2.safetensors"):
        assert not is_at_hand("a/model")
        (snapshot / name).write_text(index)
    assert is_at_hand("a/model")
