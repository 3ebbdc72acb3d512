import subprocess
import sys

import pytest
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app
from kernelgen.core.generator import VERSION


@pytest.mark.parametrize("arguments", [["--help"], ["new", "--list"], ["new", "nonsense"]])
def test_help_and_early_errors_import_no_heavy_library(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "kernelgen", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}


def test_the_version_is_the_one_that_projects_record():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"kernelgen {VERSION}\n"


@pytest.mark.parametrize("command", ["optimize", "scan"])
def test_a_blank_model_isnt_taken_for_the_default(command):
    result = CliRunner().invoke(app, [command, " "])
    assert result.exit_code == 2 and "It is empty" in result.output


def test_the_list_shows_the_recipes():
    listed = CliRunner().invoke(app, ["new", "--list"]).stdout
    assert all(name in listed for name in ("rmsnorm", "layernorm", "gated-mlp", "norm-mlp"))


@pytest.mark.parametrize("arguments", [["--debug", "new", "nope"], ["new", "nope", "--debug"]])
def test_debug_lets_the_error_through(arguments):
    assert isinstance(CliRunner().invoke(app, arguments).exception, kernelgen.UsageError)


def test_every_public_name_is_callable_after_all_are_imported():
    for _ in range(2):  # a submodule of the same name would replace a function on import
        assert all(callable(getattr(kernelgen, name)) for name in kernelgen.__all__)
