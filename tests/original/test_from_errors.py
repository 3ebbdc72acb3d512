import sys
from pathlib import Path

import pytest
from own_code import HEAD, HELPERS, source, write

import kernelgen
from kernelgen.core.origin import Origin
from kernelgen.model.original import load_original

CLASS = "class Model(nn.Module):\n    def forward(self, x):\n        return x.relu() * 2\n"
FIXED = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(32768, 32768)

    def forward(self, x):
        return self.layer(x).relu()
"""
NEEDS_A_WIDTH = FIXED.replace("__init__(self)", "__init__(self, width)")


@pytest.mark.parametrize(
    ("code", "typed", "options", "message"),
    [
        (HEAD + CLASS, "model.py:Model", {}, r"(?s)def get_init_inputs\(\).*def get_inputs\(\)"),
        (f"{HEAD}{NEEDS_A_WIDTH}\ndef get_inputs(): pass", "model.py:Model", {}, "no example"),
        (source(CLASS), "model.py", {}, "FILE.py:OBJECT"),
        (source(CLASS), "mode.py:Model", {}, "no Python file"),
        (source(CLASS), "model.py:model", {}, "Did you mean Model"),
        (source(CLASS), "no_such.module:Model", {}, "No module named 'no_such'"),
        (source(CLASS), "model.py:Model", {"example": "none.py"}, "no Python file"),
        (source(CLASS), "model.py:Model", {"model": "qwen3"}, "--model is for a model"),
        (source(CLASS), None, {"example": "model.py"}, "goes with --from"),
        (source(CLASS + "net = Model()"), "model.py:net", {}, "Name its class"),
        (source("def Model(:"), "model.py:Model", {}, "SyntaxError.*line 7"),
        (source("raise SystemExit(2)"), "model.py:Model", {}, "__main__"),
        (source(CLASS, inputs="[1 / 0]"), "model.py:Model", {}, "ZeroDivision.*at model.py:17"),
        (source(CLASS, inputs="[]"), "model.py:Model", {}, "fails on its example.*missing 1"),
        (source("def Model(x): pass"), "model.py:Model", {}, "returns no tensor"),
        (source("Model = lambda x: x + 1"), "model.py:Model", {}, "isn't written with `def`"),
        (source(FIXED, inputs="[torch.rand(9, 32768)]"), "model.py:Model", {}, "small enough"),
    ],
    ids=lambda value: "" if "\n" in str(value) else None,
)
def test_bad_input_is_named_and_writes_nothing(
    code, typed, options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, code)
    with pytest.raises(kernelgen.UsageError, match=message):
        kernelgen.new("fast", from_=typed, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["model.py"]


USES = "class Model(nn.Module):\n    def forward(self, x):\n        return swish(x)\n"
ADDS_A_FOLDER = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__) + '/../lib')\n"
LAYOUTS = {
    "a neighbour named as a library": (
        {"a/3 my.model.py": source(f"from kernels import swish\n{USES}"), "a/kernels.py": HELPERS},
        (" a/3 my.model.py : Model ", None),
    ),
    "a package": (
        {
            "net/__init__.py": "",
            "net/parts.py": HELPERS,
            "net/model.py": f"\ufeff{HEAD}from .parts import swish\n{USES}".replace("\n", "\r\n"),
            "tests/example.py": source("import net.model"),
        },
        ("net.model:Model", "tests/example.py"),
    ),
    "from the current folder": (
        {"a/model.py": source(f"from lib.parts import swish\n{USES}"), "lib/parts.py": HELPERS},
        ("a/model.py:Model", None),
    ),
    "through sys.path": (
        {
            "a/model.py": source(f"{ADDS_A_FOLDER}from parts import swish\n{USES}"),
            "lib/parts.py": HELPERS,
        },
        ("a/model.py:Model", None),
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_copy_of_the_files_is_whole(layout, tmp_path, monkeypatch):
    files, typed = LAYOUTS[layout]
    monkeypatch.setattr(sys, "path", [*sys.path])
    write(tmp_path / "mine", {**files, "unused.py": "secret = 1"})
    original = load_original(Origin.parse(*typed), tmp_path / "mine")
    kept = original.files
    assert len(kept) == len(files) and not list(tmp_path.rglob("__pycache__"))

    (tmp_path / "mine").rename(tmp_path / "gone")
    write(tmp_path / "copy", {name: text.decode() for name, text in kept.items()})
    copy = load_original(original.origin, Path(tmp_path / "copy"))
    assert copy.small.output.equal(original.small.output)
