import pytest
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
