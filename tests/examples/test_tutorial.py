import re
import shlex
import subprocess
import sys
from pathlib import Path

from loopback_hub import LoopbackHub
from typer.testing import CliRunner

from kernelgen.cli import app

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"


def apply(diff):
    header, *lines = diff.splitlines()
    path = Path(header.removeprefix("--- "))
    old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] == sign) for sign in "-+")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def run(line, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "cd":
        monkeypatch.chdir(*arguments)
    elif program == "pytest":
        subprocess.run([sys.executable, "-m", "pytest", "-q"], check=True)
    else:
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == line.endswith("# fails"), f"{line}\n{result.output}"


def test_the_tutorial_ends_with_a_published_kernel(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LoopbackHub(tmp_path / "hf") as hub:
        for kind, block in re.findall(r"```(sh|diff)\n(.*?)```", TUTORIAL.read_text(), re.S):
            if kind == "diff":
                apply(block)
            else:
                for line in block.splitlines():
                    run(line, monkeypatch)
        published = hub.files("owner/my-silu", "v1")
    assert b"tl.sigmoid(-x)" in published["build/torch-cuda/my_silu/kernel.py"]
