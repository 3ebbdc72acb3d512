import difflib
import re
import shutil
import subprocess
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accuracy import DEVICE
from fixtures import released_project
from kernels import get_local_kernel
from torch.autograd.functional import hessian
from typer.testing import CliRunner

import kernelgen
from kernelgen.cli import app
from kernelgen.core.card import find_snippet, with_snippet
from kernelgen.core.files import changes_between, read_tree
from kernelgen.core.lock import LOCK, parse_lock, write_derived
from kernelgen.core.project import open_project
from kernelgen.model import project_model
from kernelgen.updating import format1, is_current, read_project

KINDS = ["norm", "fusion", "attention", "own", "cuda"]
CONFLICT = re.compile(r"^<{7} .*?^={7}\n(.*?)^>{7} [^\n]*\n", re.M | re.S)


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rewrite(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def as_if_written_with(root, name, old, new):
    """Make the project look as if an earlier generator had written `new` in place of `old`."""
    lock = parse_lock((root / LOCK).read_bytes())
    rewrite(root / name, old, new)
    base = {**lock.base, name: (root / name).read_bytes()}
    (root / LOCK).write_bytes(replace(lock, base=base).dump())


@pytest.fixture
def current(rmsnorm_project, tmp_path):
    ignored = shutil.ignore_patterns("build")
    return shutil.copytree(rmsnorm_project, tmp_path / "rmsnorm", ignore=ignored)


@pytest.fixture(scope="module")
def unedited(tmp_path_factory):
    """The result of updating a project of 0.1.0 that nobody has edited."""
    results = {}

    def update(kind):
        if kind not in results:
            results[kind] = kernelgen.update(
                released_project(1, kind, tmp_path_factory.mktemp(kind))
            )
        return results[kind]

    return update


def edited_project(kind, folder, updated):
    """Edit layers.py and a kernel in places that the templates haven't changed."""
    root = released_project(1, kind, folder)
    sources = open_project(root).sources
    for path in (
        sources / "layers.py",
        max(sources.glob("*/*kernel.py"), key=lambda p: kind in p.parent.name),
    ):
        name = path.relative_to(root).as_posix()
        old = path.read_text().splitlines(keepends=True)
        new = (updated.root / updated.moved.get(name, name)).read_text().splitlines(keepends=True)
        same = difflib.SequenceMatcher(None, old, new, False).find_longest_match()
        old.insert(same.a + same.size // 2, "# mine\n")
        path.write_text("".join(old))
    return root


def count_mine(root):
    return sum(data.count(b"# mine") for data in read_tree(root / "torch-ext").values())


def make_a_conflict(root, updated):
    """Edit a line of layers.py that the templates have changed too."""
    path = open_project(root).sources / "layers.py"
    new = (updated.root / path.relative_to(root)).read_text().splitlines()
    changed = [line for line in path.read_text().splitlines() if line not in [*new, "# mine"]]
    line = next(line for line in changed if "import" not in line)  # an import follows its move
    rewrite(path, line, f"{line}  # mine")
    return path


def test_an_old_project_becomes_what_is_written_today(unedited, rmsnorm_project):
    updated = unedited("norm")
    assert updated.ok and updated.same_version
    ours, fresh = (
        {n: c for n, c in read_tree(root).items() if not n.startswith(("build/", "kernelgen.toml"))}
        for root in (updated.root, rmsnorm_project)
    )
    assert ours == fresh
    assert open_project(updated.root).kernels[0].request == {"replaces": "Qwen3RMSNorm"}


def test_a_project_is_current_only_with_todays_support_files(current):
    project = open_project(current)
    assert is_current(project, parse_lock((current / LOCK).read_bytes()))
    as_if_written_with(current, "torch-ext/rmsnorm/_support/runtime.py", "import", "import ")
    assert not is_current(project, parse_lock((current / LOCK).read_bytes()))


@pytest.mark.thorough
def test_a_second_run_changes_nothing(unedited):
    root = unedited("norm").root
    before = read_tree(root)
    assert "is up to date" in cli("update", root).stdout
    assert read_tree(root) == before


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [*KINDS, "several", "moved"])
def test_what_0_1_0_wrote_is_known_to_the_byte(kind, tmp_path):
    project = open_project(released_project(1, kind, tmp_path))
    written = read_tree(project.root)
    del written["kernelgen.toml"], written["model-config.json"]
    assert format1.recover(project, read_project(project), project_model(project)).base == written


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [*KINDS[1:], "several", "moved"])
def test_an_unedited_project_can_be_pushed_to_the_same_version(unedited, kind):
    updated = unedited(kind)
    assert (updated.fault, updated.breaks, updated.conflicts, updated.kept) == (None, (), (), ())
    assert updated.same_version


@pytest.mark.thorough
def test_a_conflict_is_named_and_stops_the_build_until_it_is_resolved(unedited, tmp_path):
    root = edited_project("norm", tmp_path, unedited("norm"))
    layers = make_a_conflict(root, unedited("norm"))
    before = read_tree(root)
    assert "+<<<<<<< yours" in cli("update", root, "--dry-run", status=1).stdout
    assert read_tree(root) == before

    assert "conflict torch-ext/rmsnorm/layers.py" in cli("update", root, status=1).stdout
    assert count_mine(root) == 3
    for command in ("build", "update"):
        assert re.search(r"layers.py:\d+ has a merge conflict", cli(command, root, status=1).stderr)
    layers.write_text(CONFLICT.sub(r"\1", layers.read_text()))
    assert "same version" in cli("update", root).stdout


@pytest.mark.thorough
def test_what_push_saved_and_what_the_owner_appended_are_no_conflict(tmp_path):
    root = released_project(1, "norm", tmp_path)
    rewrite(root / "build.toml", "version = 1", "version = 2")
    rewrite(root / "build.toml", "[torch-", '[general.hub]\nrepo-id = "me/x"\n\n[torch-')
    for path in [*root.glob("*.md"), *root.rglob("*.py")]:
        path.write_text(path.read_text() + "# mine\n")
    count = count_mine(root)
    assert kernelgen.update(root).same_version
    assert count_mine(root) == count
    assert (open_project(root).repo_id, open_project(root).version) == ("me/x", 2)


@pytest.mark.thorough
def test_an_own_kernel_survives_with_the_files_that_its_owner_added(tmp_path):
    root = released_project(1, "own", tmp_path)
    op = root / "torch-ext/my_op/my_op"
    (op / "blocks.py").write_text("from ..launch import cdiv\n\nCOUNT = cdiv(5, 2)\n")
    (op / "table.bin").write_bytes(b"\xff\0")
    kernel = (op / "kernel.py").read_text() + "\n\nfrom .blocks import COUNT\n"
    (op / "kernel.py").write_text(kernel)
    reference = re.sub('^""".*', '"""Mine."""', (op / "reference.py").read_text())
    (op / "reference.py").write_text(reference)
    updated = kernelgen.update(root)
    assert updated.same_version and updated.kept == ("torch-ext/my_op/my_op/reference.py",)
    assert (op / "reference.py").read_text() == reference
    assert (op / "blocks.py").read_text().startswith("from .._support.launch import cdiv\n")
    assert (op / "kernel.py").read_text().endswith("from .blocks import COUNT\n")
    assert (op / "table.bin").read_bytes() == b"\xff\0"


@pytest.mark.thorough
def test_a_finished_own_kernel_stays_the_owners_and_gains_second_derivatives(tmp_path):
    root = released_project(1, "own", tmp_path)
    op = root / "torch-ext/my_op/my_op"
    rewrite(op.parent / "layers.py", "self.act_fn(", "my_op(")
    rewrite(op.parent / "layers.py", "my_op(down_proj)", "down_proj")
    rewrite(op / "reference.py", "x.clone()", "x * x.sigmoid()")
    rewrite(op / "kernel.py", "y = x  #", "y = x * tl.sigmoid(x)  #")
    rewrite(
        op / "kernel.py",
        "tl.full(x.shape, 1.0, tl.float32)",
        "tl.sigmoid(x) * (1 + x * tl.sigmoid(-x))",
    )
    assert kernelgen.update(root).same_version
    assert "slower than stock" not in (root / "CARD.md").read_text()
    assert kernelgen.update(root).diff == ""

    kernelgen.build(root)
    silu = get_local_kernel(root).layers.my_op
    with pytest.warns(UserWarning, match="no second"):
        curvature = hessian(lambda x: silu(x).sum(), torch.zeros(1, device=DEVICE))
    assert curvature.item() == pytest.approx(0.5)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["my-op", "fused-loss"])
def test_a_project_of_today_is_up_to_date_and_keeps_its_edits(name, tmp_path):
    replaces = "RMSNorm" if name == "my-op" else None
    root = kernelgen.new(name, replaces=replaces, out=tmp_path / name).root
    (kernel,) = root.glob("torch-ext/*/*/kernel.py")
    fresh = kernel.read_text()
    as_if_written_with(root, kernel.relative_to(root).as_posix(), "import triton\n", "")
    kernel.write_text(kernel.read_text() + "# mine\n")
    updated = kernelgen.update(root)
    assert updated.same_version and len(updated.changed) == 2  # with the lock
    assert kernel.read_text() == fresh + "# mine\n"


@pytest.mark.thorough
def test_an_edit_that_needs_a_name_that_is_gone_is_reported(tmp_path):
    root = released_project(1, "norm", tmp_path)
    layers = root / "torch-ext/rmsnorm/layers.py"
    mine = "def mine(x):\n    return norm(x, None, None, 1e-6)\n\n\n"
    rewrite(layers, "class CustomRMSNormLayout", f"{mine}class CustomRMSNormLayout")
    assert "uses `norm`" in cli("update", root, status=1).stdout
    assert mine in layers.read_text()


@pytest.mark.thorough
def test_stock_code_from_another_transformers_is_refreshed(unedited, tmp_path):
    root = shutil.copytree(unedited("own").root, tmp_path / "own")
    name = "torch-ext/my_op/layers.py"
    fresh = (root / name).read_text()
    as_if_written_with(root, name, "self.act_fn(", "self.old_name(")
    (root / name).write_text("# mine\n" + (root / name).read_text())
    assert kernelgen.update(root).ok
    assert (root / name).read_text() == "# mine\n" + fresh


@pytest.mark.thorough
def test_a_kernel_goes_once_the_manifest_and_the_card_have_both_dropped_it(current):
    before = read_tree(current)
    kernelgen.new("rope", out=current)
    (current / "kernelgen.toml").write_bytes(before["kernelgen.toml"])
    assert "request of Rope" in cli("update", current, status=2).stderr
    card = (current / "CARD.md").read_text()
    snippet = find_snippet(before["CARD.md"].decode())
    (current / "CARD.md").write_text(with_snippet(card, snippet))
    updated = kernelgen.update(current)
    assert updated.ok and not updated.same_version
    assert changes_between(before, read_tree(current)).keys() == {LOCK}


@pytest.mark.thorough
def test_a_changed_interface_needs_a_new_version_also_after_a_conflict(current):
    layers = current / "torch-ext/rmsnorm/layers.py"
    as_if_written_with(current, "torch-ext/rmsnorm/layers.py", "hidden_states", "x")
    rewrite(layers, "x: Tensor) -> Tensor:", "x: Tensor) -> Tensor:  # mine")
    assert kernelgen.update(current).conflicts
    layers.write_text(CONFLICT.sub(r"\1", layers.read_text()))
    before = read_tree(current)
    output = cli("update", current).stdout
    assert "new version" in output and "CustomRMSNorm.forward" in output
    assert read_tree(current) == before

    rewrite(current / "build.toml", "version = 1", "version = 2")
    assert kernelgen.update(current).same_version


@pytest.mark.thorough
def test_a_lost_lock_is_written_again_and_derived_files_stay(current):
    lock = (current / LOCK).read_bytes()
    (current / LOCK).unlink()
    assert kernelgen.update(current).created == (LOCK,)
    assert (current / LOCK).read_bytes() == lock

    name = "tests/test_custom_rms_norm.py"
    as_if_written_with(current, name, "import", "import ")
    write_derived(open_project(current), {name: b"# derived\n"}, read_tree(current))
    assert kernelgen.update(current).diff == ""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('generator = "', 'generator = "9', "Upgrade kernelgen"),
        ('"rmsnorm"', '"rmsnorm"\nrequest = { statless = true }', "Did you mean stateless"),
        ('"rmsnorm"', '"rmsnorm"\nrequest = { replaces = 1 }', "`replaces` can't be 1"),
        ('"rmsnorm"', '"rmsnrom"', "Did you mean rmsnorm"),
        ('"rmsnorm"', '"custom"', "request of CustomRMSNorm"),
        ('"CustomRMSNorm"', '"a b"', "can't be named 'a b'"),
    ],
)
def test_a_manifest_that_cant_be_followed_changes_nothing(current, old, new, message):
    rewrite(current / "kernelgen.toml", old, new)
    before = read_tree(current)
    assert message in cli("update", current, status=2).stderr
    assert read_tree(current) == before


def test_the_frozen_release_is_the_one_in_git():
    def git(*arguments, **options):
        folder = Path(__file__).parents[2]
        return subprocess.run(["git", *arguments], cwd=folder, capture_output=True, **options)

    if not shutil.which("git") or git("cat-file", "-e", "d6c7cbf").returncode:
        pytest.skip("needs the repository's history")
    with tarfile.open(format1.ARCHIVE) as archive:
        files = {m.name: archive.extractfile(m).read() for m in archive if m.isfile()}
    names = "".join(f"d6c7cbf:{name}\n" for name in files).encode()
    in_git = git("cat-file", "--batch=", input=names).stdout
    assert in_git == b"".join(b"\n" + content + b"\n" for content in files.values())


@pytest.mark.slow
@pytest.mark.parametrize("state", ["unedited", "edited", "resolved"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_updated_project_passes_check(unedited, kind, state, tmp_path):
    root = unedited(kind).root
    if state != "unedited":
        root = edited_project(kind, tmp_path, unedited(kind))
        if state == "resolved":
            layers = make_a_conflict(root, unedited(kind))
            assert kernelgen.update(root).conflicts == (layers.relative_to(root).as_posix(),)
            layers.write_text(CONFLICT.sub(r"\1", layers.read_text()))
        assert kernelgen.update(root).same_version
        assert count_mine(root) == 2
    assert not kernelgen.check(root).with_status("failed")
