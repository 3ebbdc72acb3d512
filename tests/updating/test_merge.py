from pathlib import PurePosixPath
from random import Random

import pytest
from fixtures import released_project
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgen import UsageError
from kernelgen.core.files import read_tree
from kernelgen.updating.imports import Relocation
from kernelgen.updating.merge import merge_trees
from kernelgen.updating.text import merge_text

P = "torch-ext/p/"


def merged(base, yours, new):
    trees = ({P + name: text.encode() for name, text in t.items()} for t in (base, yours, new))
    result = merge_trees(*trees)
    return {name.removeprefix(P): data.decode() for name, data in result.files.items()}, result


def test_untouched_files_are_replaced_moved_and_removed():
    base = {"a.py": "a = 1\n", "launch.py": "x = 1\n", "gone.py": "g = 1\n"}
    new = {"a.py": "a = 2\n", "_support/launch.py": "y = 2\n", "fresh.py": "f = 1\n"}
    files, result = merged(base, base, new)
    assert files == new
    assert result.moved == {P + "launch.py": P + "_support/launch.py"}


def test_an_edit_follows_its_file_and_keeps_its_line_endings():
    base, new = {"x.py": "a\nb\nc\n"}, {"_support/x.py": "a\nb\nC\n"}
    files, _ = merged(base, {"x.py": "\ufeffA\r\nb\r\nc"}, new)
    assert files == {"_support/x.py": "\ufeffA\r\nb\r\nC\r\n"}


def test_a_conflict_is_marked_as_git_marks_it():
    files, result = merged({"x.py": "a\nb\n"}, {"x.py": "a\nmine\n"}, {"x.py": "a\nnew\n"})
    assert files["x.py"].startswith("a\n<<<<<<< yours\nmine\n=======\nnew\n>>>>>>> kernelgen ")
    assert result.conflicts == (P + "x.py",)


@pytest.mark.parametrize(
    ("yours", "wanted"),
    [
        ("import a\nimport mine\nif a:\n    b\n", "import A\nimport mine\nif a:\n    B\n"),
        ("# mine\nimport a\nif a:\n    b\nmine()\n", "# mine\nimport A\nif a:\n    B\nmine()\n"),
        ("import a\nif a:\n    # mine\n    b\n", "import A\nif a:\n    # mine\n    B\n"),
        ("import a\nif a:\n    b\n    mine(b)\n", None),
    ],
)
def test_an_addition_beside_our_change_conflicts_only_inside_a_block(yours, wanted):
    text, clean = merge_text("import a\nif a:\n    b\n", yours, "import A\nif a:\n    B\n")
    assert (text if clean else None) == wanted


@pytest.mark.parametrize(
    ("base", "yours", "new", "wanted"),
    [
        ("abc", "aXc", "AbC", "AXC"),
        ("abc", "ac", "AbC", "AC"),
        ("abcd", "aXYd", "AbcD", "AXYD"),
        ("abc", "aXY", "AbC", None),
        ("abcd", "aXYd", "AbZcD", None),  # we added a line among those
        ("abcb", "aXcb", "AbC", None),  # which `b` did we keep?
    ],
)
def test_an_edit_between_our_changes_is_merged(base, yours, new, wanted):
    text, clean = merge_text(*("".join(f"{line}\n" for line in t) for t in (base, yours, new)))
    assert (text.replace("\n", "") if clean else None) == wanted


edited_lines = st.lists(st.sampled_from(["keep"] * 3 + ["add", "replace", "delete"]), min_size=8)


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["a", "b", "  c", "  d", "", "e", "f"]), min_size=8, max_size=8),
    edited_lines,
    edited_lines,
)
def test_a_merge_keeps_each_sides_lines_once_and_in_order(base, theirs, ours):
    def edited(edits, side):
        lines = []
        for number, (line, edit) in enumerate(zip(base, edits, strict=False)):
            lines += [line] * (edit in ("keep", "add"))
            lines += [f"{line[:-1]}{side} {number}"] * (edit in ("add", "replace"))
        return lines

    sides = {"mine": edited(theirs, "mine"), "new": edited(ours, "new")}
    text, _ = merge_text(*("\n".join([*lines, "end\n"]) for lines in (base, *sides.values())))
    for side, lines in sides.items():
        assert [x for x in text.split("\n") if side in x] == [x for x in lines if side in x]


def test_spaces_at_the_ends_of_lines_are_no_conflict():
    assert merge_text("a\nb\nc\n", "mine \nb \nc\t\n", "a\nb\nC\n") == ("mine \nb\nC\n", True)


def test_a_file_that_git_takes_for_binary_is_refused_by_name():
    with pytest.raises(UsageError, match=r"x\.py isn't UTF-8 text"):
        merged({"x.py": "a\n"}, {"x.py": "a\0\n"}, {"x.py": "b\n"})


def test_a_dropped_file_stays_if_it_is_edited_or_imported():
    base = {"edited.py": "a\n", "used.py": "from . import deep\n", "deep.py": "", "unused.py": ""}
    yours = {**base, "edited.py": "mine\n", "mine.py": "from .used import f\n"}
    files, result = merged(base, yours, {})
    assert files.keys() == yours.keys() - {"unused.py"}
    assert len(result.kept) == 3


def test_a_deleted_file_stays_deleted_unless_it_is_now_imported():
    base = {"a.py": "", "b.py": "b = 1\n", "c.py": "c = 1\n"}
    new = {"a.py": "from .b import b\n", "b.py": "b = 2\n", "c.py": "c = 2\n"}
    assert merged(base, {"a.py": ""}, new)[0].keys() == {"a.py", "b.py"}


def test_the_owners_file_is_never_replaced_by_one_of_the_same_name():
    files, result = merged({}, {"x.py": "mine\n"}, {"x.py": "new\n"})
    assert "mine\n" in files["x.py"] and result.conflicts
    with pytest.raises(UsageError, match="which exists"):
        merged({"x.py": "a\n"}, {"x.py": "a\n", "s/x.py": "mine\n"}, {"s/x.py": "a\n"})


@pytest.mark.parametrize(
    ("path", "before", "after"),
    [
        (P + "op/a.py", "from ..launch import L  # é", "from .._support.launch import L  # é"),
        (
            P + "op/a.py",
            "from ..launch import (\n a,\n)",
            "from .._support.launch import (\n a,\n)",
        ),
        (P + "a.py", "from . import launch, op", "from ._support import launch\nfrom . import op"),
        (P + "a.py", "if a:\n  from . import norm", "if a:\n  from . import rms as norm"),
        (P + "launch.py", "from ._ops import ops", "from .._ops import ops"),
        ("tests/test_a.py", "from p.launch import L", "from p._support.launch import L"),
        (P + "a.py", "from launch import L  # from .launch import L", None),
    ],
)
def test_imports_follow_a_move(path, before, after):
    moves = {"launch.py": "_support/launch.py", "norm/__init__.py": "rms/__init__.py"}
    moves = {P + old: P + new for old, new in moves.items()}
    assert Relocation.of(moves, moves).applied(path, before) == (after or before)


@pytest.fixture(scope="module")
def releases(tmp_path_factory, rmsnorm_project):
    """The same project, as 0.1.0 wrote it and as it is written today."""
    old = released_project(1, "norm", tmp_path_factory.mktemp("old"))
    skipped = ("build/", "kernelgen.", "model-config", ".pytest_cache")
    trees = (read_tree(root) for root in (old, rmsnorm_project))
    return [{name: data for name, data in t.items() if not name.startswith(skipped)} for t in trees]


kinds = st.sampled_from(
    ["insert", "code", "extend", "replace", "delete", "append", "new file", "crlf"]
)


@settings(max_examples=15)
@given(st.lists(kinds, min_size=10, max_size=40), st.integers())
def test_no_line_of_the_owners_is_lost(releases, edits, seed):
    base, new = releases
    random = Random(seed)
    lines = {name: data.decode().splitlines() for name, data in base.items()}
    crlf = set()
    for number, kind in enumerate(edits):
        name = random.choice(sorted(name for name in lines if len(lines[name]) > 1))
        text, mine = lines[name], f"# mine {number}."
        place = random.randrange(len(text))
        match kind:
            case "insert":
                text.insert(place, mine)
            case "code":
                text.insert(place, f"{' ' * random.choice([0, 4, 8])}x = {number}  {mine}")
            case "extend":
                text[place] += f"  {mine}"
            case "replace":
                text[place] = mine
            case "delete":
                del text[place]
            case "append":
                text.append(mine)
            case "new file":
                lines[str(PurePosixPath(name).with_name(f"mine_{number}.py"))] = [mine]
            case "crlf":
                crlf.add(name)
    yours = {
        name: "".join(line + ("\r\n" if name in crlf else "\n") for line in text).encode()
        for name, text in lines.items()
    }

    result = merge_trees(base, yours, new)
    for name, text in lines.items():
        found = result.files.get(result.moved.get(name, name), b"").decode().splitlines()
        for line in (line for line in text if "# mine" in line):
            # An import may have followed a move. The owner's part of that line stays.
            mine = line[line.index("# mine") :]
            assert line in found or ("import" in line and any(mine in f for f in found))
    assert {name for name, data in result.files.items() if b"<<<<<<<" in data} == {
        *result.conflicts
    }
