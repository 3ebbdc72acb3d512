import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from loopback_hub import LoopbackHub
from typer.testing import CliRunner

from kernelgen.cli import app

pytestmark = pytest.mark.thorough

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def apply(diff):
    header, *lines = diff.splitlines()
    path = Path(header.removeprefix("--- "))
    old, new = ("".join(f"\n{line[1:]}" for line in lines if line[0] == sign) for sign in "-+")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "cd":
        monkeypatch.chdir(*arguments)
    elif program == "pytest":
        subprocess.run([sys.executable, "-m", "pytest", "-q"], check=True)
    elif torch.cuda.is_available() or not line.endswith("# on a GPU"):
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == line.endswith("# fails"), f"{line}\n{result.output}"


def test_the_tutorial_ends_with_a_published_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LoopbackHub(tmp_path / "hf") as hub:
        for kind, block in re.findall(r"```(sh|diff|python)\n(.*?)```", TUTORIAL.read_text(), re.S):
            if kind == "diff":
                apply(block)
            elif named := re.match(r"# (\w+\.py)\n", block):
                (tmp_path / named[1]).write_text(block)
            elif kind == "python":
                assert block in Path("torch-ext/gated_norm/gated_norm/kernel.py").read_text()
            else:
                for line in block.splitlines():
                    run(line, monkeypatch)
        published = hub.files("owner/gated-norm", "v1")
    kernel = published["build/torch-cuda/gated_norm/kernel.py"]
    assert b"evict_first" in kernel and b"input_dtype" not in kernel

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert runpy.run_path("use.py")["norm"].forward.__qualname__ == "GatedNorm.forward"
