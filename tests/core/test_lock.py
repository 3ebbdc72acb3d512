import shutil
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgen import UsageError
from kernelgen.core.generator import VERSION
from kernelgen.core.lock import Lock, edited_by_hand, parse_lock, write_derived
from kernelgen.core.project import open_project
from kernelgen.templates.package._support.imports import TESTED_TRANSFORMERS

files = st.dictionaries(st.text(), st.binary(), min_size=1, max_size=3)


@given(st.builds(Lock, files, files, files, files))
def test_a_lock_reads_back_however_git_checked_it_out(lock):
    assert parse_lock(lock.dump()) == parse_lock(lock.dump().replace(b"\n", b"\r\n")) == lock


@pytest.mark.parametrize("content", [b"", b"<<<<<<< HEAD\n", b'[base]\na = "b"', b"base = 1"])
def test_a_damaged_lock_names_the_fix(content):
    with pytest.raises(UsageError, match="kernelgen update"):
        parse_lock(content)


def test_it_tells_the_owners_edits_from_generated_code(rmsnorm_project, tmp_path):
    project = open_project(shutil.copytree(rmsnorm_project, tmp_path / "rmsnorm"))
    name = "torch-ext/rmsnorm/layers.py"
    path = project.root / name
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert not edited_by_hand(project, name)
    path.write_bytes(b"# mine\n")
    assert edited_by_hand(project, name)
    write_derived(project, {name: b"# derived\n"}, {name: b"# mine\n"})
    assert path.read_bytes() == b"# derived\n"
    assert not edited_by_hand(project, name)


def test_projects_record_the_versions_that_are_released_and_tested():
    pyproject = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert pyproject["project"]["version"] == VERSION
    assert f"transformers>={TESTED_TRANSFORMERS},<6" in pyproject["project"]["dependencies"]
