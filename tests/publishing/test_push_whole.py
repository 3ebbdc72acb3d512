"""From a generated project, through the real check and the Hub, into stock Transformers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kernelgen.cli import app
from kernelgen.publishing.compatibility import breaks
from kernelgen.publishing.interface import read_interface

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_printed_snippet_loads_what_was_pushed(
    hub, fusion_project, tmp_path, monkeypatch, device
):
    shutil.copytree(fusion_project, tmp_path / "work" / fusion_project.name)
    monkeypatch.chdir(tmp_path / "work")
    result = CliRunner().invoke(app, ["push", "owner/repo"], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr

    snippet = result.stdout.partition("\n\n")[2]
    assert '"owner/repo:RMSNormMLP"' in snippet
    assert '{"version": 1, "trust_remote_code": True}' in snippet
    card = hub.files("owner/repo", "main")["README.md"].decode()
    assert snippet in card and "  - Passed: " in card and "your-name" not in card

    script = Path(__file__).with_name("stock_user.py")
    user = subprocess.run(
        [sys.executable, script, snippet, tmp_path / "model", device],
        capture_output=True,
        text=True,
    )
    assert user.returncode == 0, user.stderr
    seen = json.loads(user.stdout.splitlines()[-1])
    assert seen["error"] < 1e-3
    assert seen["forward"] == "RMSNormMLP.forward"
    assert hub.repo("owner/repo").branches["v1"] in seen["file"]
    assert not seen["imported_kernelgen"]


def test_the_gate_reads_generated_layouts(rmsnorm_project, fusion_project):
    def interface(project):
        (sources,) = (path.parent for path in project.glob("torch-ext/*/layers.py"))
        files = {p.relative_to(sources).as_posix(): p.read_bytes() for p in sources.rglob("*.py")}
        return read_interface(files.get)

    norm, fusion = interface(rmsnorm_project), interface(fusion_project)
    assert norm.layers["CustomRMSNormLayout"].parameters == {"scale"}
    assert fusion.layers["RMSNormMLPLayout"].parameters == {"scale", "gate_up_proj", "down_proj"}
    assert "the layer CustomRMSNorm is gone" in breaks(norm, fusion)
