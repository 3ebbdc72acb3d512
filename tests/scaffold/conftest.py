import sys

import pytest
from transformers import dynamic_module_utils
from typer.testing import CliRunner

from kernelgen.cli import app


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs a command in an empty folder, and asserts its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture(scope="module")
def own_code_cache(tmp_path_factory):
    """Transformers copies a model's code here, and imports it as `transformers_modules`."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    folder = tmp_path_factory.mktemp("modules")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(folder))
        patch.setattr(sys, "path", [str(folder), *sys.path])
        (folder / "__init__.py").touch()
        forget()
        yield folder
        forget()
