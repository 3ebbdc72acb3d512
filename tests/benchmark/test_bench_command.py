"""What is typed, what is printed, and what is saved."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from bench_support import write_project
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import kernelgen
from kernelgen.benchmark import Case, Figure, Results, Spread, card_section, saved
from kernelgen.benchmark.agenda import USUAL_SHAPES, Shape, parse_shape, read_agenda
from kernelgen.benchmark.payoff import judge, with_cases
from kernelgen.benchmark.results import results_from
from kernelgen.cli import app
from kernelgen.publishing.release import build_release

sizes = st.integers(1, 10**9)


@pytest.fixture
def project(tmp_path):
    project = write_project(tmp_path, ["rmsnorm"])
    kernelgen.build(project.root)
    return project


def made_up(project, shape="4096x1024", failure=""):
    def spread(time):
        return Spread(time, 0.99 * time, 1.01 * time)

    kernel = Figure("kernel", "kernel", spread(8), spread(20), 8 << 20)
    figures = (
        Figure("stock", "stock", spread(56), spread(80), 40 << 20),
        Figure("kernel", "kernel", failure=failure) if failure else kernel,
        Figure("torch.compile", "peer", spread(10), spread(60), 8 << 20),
        Figure("Liger", "peer", failure="out of memory"),
        Figure("copy", "limit", spread(6)),
    )
    verdicts = (judge("Norm", ()),)
    empty = Results(True, saved.build_id(project), "a/$b|c", "GPU 1", {"torch": "2"}, (), verdicts)
    return with_cases(empty, [Case("Norm", shape, work=0.016, unit="GB/s", figures=figures)])


@given(sizes, st.lists(sizes, max_size=2), st.booleans())
def test_a_shape_reads_back_however_it_is_typed(rows, widths, backward):
    shape = Shape(rows, tuple(widths), backward)
    assert parse_shape(str(shape)) == shape
    assert parse_shape(f" {shape}\r\n".upper().replace("X", " X ")) == shape


def test_shapes_alone_leave_the_model_out(project):
    everything, shaped = read_agenda(project), read_agenda(project, shapes=["7", "7"])
    assert (everything.shapes, len(everything.workloads)) == (USUAL_SHAPES, 5)
    assert "compile-model" not in everything.peers
    assert (shaped.shapes, shaped.workloads) == ((Shape(7),), ())
    chosen = read_agenda(project, only=["Train : 2 X 64, prefill", "train:8"], quantized=" FP4")
    assert chosen.workloads == (("prefill", 0, 0), ("train", 2, 64), ("train", 8, 0))
    assert (chosen.shapes, chosen.quantized) == ((), "nf4")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        *((["--shape", text], "Can't read") for text in ("", "0", "4x", "1x2x3x4", "1 6", "1+b")),
        (["--shape", "1x64x96"], "has none"),
        (["--peer", "ligre"], "Did you mean liger?"),
        (["--only", "decode:0"], "BATCHxTOKENS"),
        (["--only", "model:4"], "BATCHxTOKENS"),
        (["--quantized", "nf4,fp8"], "one format"),
        (["--only", "layer"], "Did you mean layers?"),
    ],
)
def test_a_bad_option_exits_2(project, options, said):
    result = CliRunner().invoke(app, ["bench", str(project.root), *options])
    assert (result.exit_code, said in result.stderr) == (2, True)


@pytest.mark.parametrize(("has_gpu", "said"), [(False, "no GPU"), (True, "TRITON_INTERPRET")])
def test_the_interpreter_is_never_timed(project, monkeypatch, has_gpu, said):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    result = CliRunner().invoke(app, ["bench", str(project.root)])
    assert (result.exit_code, result.stdout, said in result.stderr) == (1, "", True)
    assert not (project.root / "benchmarks").exists()


def test_the_table_and_the_json_show_the_results(project, monkeypatch):
    results = made_up(project)
    monkeypatch.setattr(kernelgen, "bench", lambda *_, **__: results)
    shown = CliRunner().invoke(app, ["bench"])
    lines = [" ".join(line.split()) for line in shown.stdout.splitlines()]
    assert shown.exit_code == 0
    assert "kernel 8.00 µs ±1.0% 20.0 µs ±1.0% 7.00x 4.00x 8.00 MiB 2000 GB/s 75%" in lines
    assert "Norm 4096x1024: 1.25x torch.compile in device time, 3.00x" in shown.stdout
    assert "Liger out of memory" in lines
    assert lines[-1].startswith("Norm pays")

    results = made_up(project, failure="its result is wrong")
    shown = CliRunner().invoke(app, ["bench", "--json"])
    assert shown.exit_code == 1
    assert results_from(json.loads(shown.stdout)) == results


def test_runs_of_one_build_add_up_and_are_charted(project):
    saved.save(project, replace(made_up(project, "2x8"), build="older"))
    saved.save(project, made_up(project, "1x8", failure="its result is wrong"))
    saved.save(project, made_up(project))
    assert card_section(project) is None
    saved.save(project, made_up(project, "1x8"))
    chart = saved.save_chart(project, made_up(project))
    assert chart.read_bytes().startswith(b"\x89PNG")
    cases = json.loads(chart.with_suffix(".json").read_text())["cases"]
    assert [case["shape"] for case in cases] == ["1x8", "4096x1024"]


def test_a_push_carries_the_figures_of_this_very_build_only(project, tmp_path_factory):
    assert "## Speed" not in build_release(project).card
    saved.save(project, made_up(project))
    (project.root / saved.FOLDER / "notes.json").write_text("[1]")
    card = build_release(project).card
    shutil.rmtree(project.root / "build")  # as in a fresh clone
    assert build_release(project, tmp_path_factory.mktemp("dry-run")).card == card
    assert "a/&#36;b&#124;c on GPU 1" in card
    assert "| Norm 4096x1024 | device | 56.0 µs | 8.00 µs | 7.00x |" in card
    (project.sources / "__init__.py").write_text("from . import layers  # edited\n")
    assert "## Speed" not in build_release(project).card


def test_the_cards_figures_need_no_torch():
    code = "import sys, kernelgen.benchmark; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
