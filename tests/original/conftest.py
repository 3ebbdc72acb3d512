import importlib.util
import shutil
import sys

import pytest
from own_code import BLOCK, write

import kernelgen


@pytest.fixture(scope="session")
def block_project(tmp_path_factory):
    """It has moved since it was written, and the files that it came from are gone."""
    folder = tmp_path_factory.mktemp("block")
    written = kernelgen.new("fast", from_=write(folder / "source", BLOCK), out=folder / "first")
    shutil.rmtree(folder / "source")
    return written.root.rename(folder / "moved")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports `model.py` from these files, as its owner would."""

    def load(files):
        folder = tmp_path / f"user-{len(list(tmp_path.iterdir()))}"
        write(folder, files)
        monkeypatch.syspath_prepend(folder)
        spec = importlib.util.spec_from_file_location("model", folder / "model.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        sys.modules.pop("helpers", None)
        return module

    return load
