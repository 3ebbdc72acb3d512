import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.thorough

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "clone", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_writes_and_builds_outside_the_checkout(source, tmp_path):
    """The other tests run on an editable install."""
    site, work = tmp_path / "site", tmp_path / "work"
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "-o", tmp_path, ROOT], check=True)
        subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
        assert not (site / "templates").exists()  # that name isn't ours to take
    elif source == "git":
        subprocess.run([*install, f"git+{ROOT.as_uri()}"], check=True)
    else:
        for folder in ("kernelgen", "templates"):
            shutil.copytree(ROOT / folder, site / folder)
    work.mkdir()

    def python(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(site)}
        command = [sys.executable, *arguments]
        return subprocess.check_output(command, cwd=work, env=environment, text=True)

    found = python("-c", "import kernelgen.core.paths as p; print(p.PACKAGE_TEMPLATE)")
    assert found.startswith(str(site))
    python("-m", "kernelgen", "new", "rmsnorm")
    python("-m", "kernelgen", "build")
    for name in (
        ".gitignore",
        ".github/workflows/kernel.yml",
        "build/torch-cuda/rms_norm/kernel.py",
    ):
        assert (work / "rmsnorm" / name).is_file()
