"""An `update` that is killed between two files, and run again."""

import signal
import subprocess
import sys

import pytest
from fixtures import released_project

import kernelgen
from kernelgen.core.files import read_tree

KILLED = """
import os, pathlib, signal, sys
import kernelgen

replace, done = pathlib.Path.replace, []
def dying(source, target):
    done.append(replace(source, target))
    if sum(path.is_relative_to(sys.argv[1]) for path in done) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.replace = dying
kernelgen.update(sys.argv[1])
"""


@pytest.mark.thorough
def test_the_second_run_gives_what_one_whole_run_does(tmp_path):
    whole, killed = (released_project(2, "rmsnorm", tmp_path / name) for name in ("a", "b"))
    before = read_tree(killed)
    assert subprocess.run([sys.executable, "-c", KILLED, killed]).returncode == -signal.SIGKILL
    assert any(content != (killed / name).read_bytes() for name, content in before.items())
    first, second = kernelgen.update(whole), kernelgen.update(killed)
    assert second.ok and second.diff == first.diff
    assert read_tree(killed) == read_tree(whole)
