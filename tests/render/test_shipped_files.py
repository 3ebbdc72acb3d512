"""A package gets only the files that it can run."""

import ast

import pytest

import kernelgen
from kernelgen.core.paths import PACKAGE_TEMPLATE
from kernelgen.core.project import open_project

OTHER_STEPS = ["decoder/sinks.py", "mlp/__init__.py"]
MOVING = ["_support/layout.py", "_support/stock_names.py", "_support/rule_registry.py"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("recipe", "model", "needed", "useless"),
    [
        (
            "decoder-layer",
            "llama",
            "rms_norm",
            ["layer_norm", "rope", *OTHER_STEPS, *MOVING],
        ),
        ("decoder-layer", "bert", "layer_norm", ["rms_norm", "attention", *MOVING]),
        ("moe-experts", "mixtral", "experts", ["mlp/matmul_kernels.py", *MOVING]),
        ("fused-loss", "llama", "loss", ["mlp", *MOVING]),
    ],
)
def test_what_a_package_leaves_out(recipe, model, needed, useless, tmp_path):
    sources = open_project(kernelgen.new(recipe, model=model, out=tmp_path).root).sources
    assert (sources / needed / "tuning.py").is_file()
    assert [name for name in useless if (sources / name).exists()] == []
    places = (tmp_path / "README.md").read_text()
    assert [op.name for op in sources.glob("[a-z]*/") if f"/{op.name}/`" not in places] == []


def test_no_named_tuple_has_a_property():
    """`torch.compile` can't trace one before Torch 2.11, and the tests run on a later release."""
    nodes = (
        n for file in PACKAGE_TEMPLATE.rglob("*.py") for n in ast.walk(ast.parse(file.read_bytes()))
    )
    classes = [ast.unparse(node) for node in nodes if isinstance(node, ast.ClassDef)]
    tuples = [source for source in classes if "(NamedTuple):" in source]
    assert tuples and [source for source in tuples if "@property" in source] == []
