import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_writes_and_builds_outside_the_checkout(source, tmp_path):
    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        (target,) = tmp_path.glob("*.whl")
    site, work = tmp_path / "site", tmp_path / "work"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, target]
    subprocess.run(install, check=True)
    work.mkdir()

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=work, env=environment, text=True)

    assert python("-c", "import kernelgen.core.paths as p; print(p.RECIPES)").startswith(str(site))
    python("-m", "kernelgen", "new", "rmsnorm")
    python("-m", "kernelgen", "build")
    for name in (
        ".gitignore",
        ".github/workflows/kernel.yml",
        "build/torch-cuda/rms_norm/kernel.py",
    ):
        assert (work / "rmsnorm" / name).is_file()
