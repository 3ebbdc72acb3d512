import hashlib
import itertools
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelgen import UsageError
from kernelgen.core.files import (
    decoded,
    edit_file,
    encoded,
    read_tree,
    undo_killed_write,
    write_files,
    write_tree,
)

BEFORE = {"a.py": b"a\n", "old/b.py": b"b\n", "c.py": b"c\n"}
CHANGES = {"a.py": b"A\n", "new/b.py": b"b\n", "old/b.py": None, "c.py": b"C" * 5000}
AFTER = {name: content for name, content in CHANGES.items() if content}

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def root(tmp_path):
    write_tree(tmp_path, BEFORE)
    return tmp_path


def write_in_a_child(root, setup):
    script = f"""
import os, pathlib, resource, signal
from kernelgen.core.files import write_files
{setup}
write_files(pathlib.Path({str(root)!r}), {CHANGES!r}, {BEFORE!r})
"""
    return subprocess.run([sys.executable, "-B", "-c", script], capture_output=True, text=True)


def test_files_are_written_and_removed_together(root):
    write_files(root, CHANGES, BEFORE)
    assert read_tree(root) == AFTER
    assert sorted(path.name for path in root.iterdir()) == ["a.py", "c.py", "new"]


@pytest.mark.parametrize(
    ("meanwhile", "message"),
    [
        (lambda root: (root / "c.py").write_text("mine"), "c.py changed"),
        (lambda root: (root / "old/b.py").write_text("mine"), "b.py changed"),
        (lambda root: (root / "a.py").unlink(), "a.py changed"),
        (lambda root: write_tree(root, {"new/b.py": b"mine"}), "in the way"),
        (lambda root: (root / "new").write_text("mine"), "in the way"),
        (lambda root: (root / "new").symlink_to(root.parent), "leads out"),
    ],
)
def test_a_change_since_the_read_is_refused(root, meanwhile, message):
    meanwhile(root)
    found = read_tree(root)
    with pytest.raises(UsageError, match=message):
        write_files(root, CHANGES, BEFORE)
    assert read_tree(root) == found


def test_of_writers_that_read_the_same_file_only_one_writes(root):
    with ThreadPoolExecutor(8) as pool:
        runs = [pool.submit(write_files, root, {"a.py": b"%d" % n}, BEFORE) for n in range(8)]
    (winner,) = [number for number, run in enumerate(runs) if run.exception() is None]
    assert (root / "a.py").read_bytes() == b"%d" % winner


def test_a_failure_midway_is_undone(root, monkeypatch):
    replace = Path.replace

    def fail_on_the_last(source, target):
        if target.name == "c.py":
            raise PermissionError
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_on_the_last)
    with pytest.raises(PermissionError):
        write_files(root, CHANGES, BEFORE)
    assert read_tree(root) == BEFORE
    assert not (root / "new").exists()


@posix_only
def test_a_folder_that_is_a_broken_link_undoes_the_rest(root):
    (root / "link").symlink_to(root / "nowhere")
    with pytest.raises(OSError):
        write_files(root, {**CHANGES, "link/c": b""}, BEFORE)
    assert read_tree(root) == BEFORE


@posix_only
def test_a_disk_with_no_room_leaves_every_file_as_it_was(root):
    child = write_in_a_child(root, "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))")
    assert "File too large" in child.stderr
    assert read_tree(root) == BEFORE


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_midway_ends_the_process_once_all_is_written(root, number):
    setup = f"""
signal.signal(signal.SIGINT, signal.default_int_handler)
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), {int(number)}))
"""
    assert write_in_a_child(root, setup).returncode == -number
    assert read_tree(root) == AFTER


def killed_after(steps):
    """Set-up for a child that dies once it has made so many changes on the disk."""
    return f"""
left = [{steps}]
def counted(change):
    def call(*args, **kwargs):
        change(*args, **kwargs)
        left[0] -= 1
        if not left[0]:
            os.kill(os.getpid(), signal.SIGKILL)
    return call
for name in ("replace", "rename", "unlink", "mkdir", "rmdir", "fsync"):
    setattr(os, name, counted(getattr(os, name)))
"""


@posix_only
def test_a_kill_at_any_step_leaves_all_of_the_change_or_none(tmp_path):
    seen = []
    for steps in itertools.count(1):
        write_tree(root := tmp_path / str(steps), BEFORE)
        if write_in_a_child(root, killed_after(steps)).returncode == 0:
            break
        undo_killed_write(root)
        seen.append(read_tree(root))
        assert seen[-1] in (BEFORE, AFTER)
        assert {path.name for path in root.iterdir()} == {n.split("/")[0] for n in seen[-1]}
    assert BEFORE in seen and AFTER in seen


@posix_only
def test_an_edit_after_a_kill_is_kept(root):
    setup = """
replace = pathlib.Path.replace
pathlib.Path.replace = lambda *paths: (replace(*paths), os.kill(os.getpid(), signal.SIGKILL))
"""
    write_in_a_child(root, setup)
    assert (root / "a.py").read_bytes() == CHANGES["a.py"]
    (root / "a.py").write_bytes(b"mine")
    undo_killed_write(root)
    assert read_tree(root) == BEFORE | {"a.py": b"mine"}


def test_a_journal_from_elsewhere_reaches_nothing_outside_the_folder(tmp_path):
    entries = json.dumps({"../other": hashlib.sha256(b"theirs").hexdigest()}).encode()
    write_tree(tmp_path, {"other": b"theirs", "root/.kernelgen-writing/journal.json": entries})
    undo_killed_write(tmp_path / "root")
    assert read_tree(tmp_path) == {"other": b"theirs"}


@posix_only
def test_an_edit_keeps_the_link_the_mode_and_the_encoding(root):
    (root / "a.py").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\nunix\nlast")
    (root / "a.py").chmod(0o750)
    (root / "link.py").symlink_to("a.py")
    edit_file(root / "link.py", lambda text: text.replace("two\n", "2\n3\n"))
    assert (root / "a.py").read_bytes() == b"\xef\xbb\xbfone\r\n2\r\n3\r\nunix\nlast"
    assert (root / "link.py").is_symlink()
    assert (root / "a.py").stat().st_mode & 0o777 == 0o750


@given(st.sampled_from(["", "\ufeff"]), st.text("aé \r\n\f\u2028"))
def test_unchanged_text_is_saved_as_the_same_bytes(bom, text):
    content = (bom + text).encode()
    assert encoded(decoded(content), like=content) == content
