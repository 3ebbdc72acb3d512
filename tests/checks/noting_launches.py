"""A plugin for a project's own tests. It lists the kernels that they launch."""

import os
from pathlib import Path

import pytest

from kernelgen.compare.interpreter import Interpreter


@pytest.fixture(scope="session", autouse=True)
def _noting():
    with (interpreter := Interpreter()).installed():
        yield
    Path(os.environ["LAUNCHED"]).write_text(" ".join({run.name for run in interpreter.launches}))
