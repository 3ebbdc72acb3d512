"""Makes the sources importable with no build, and runs Triton's interpreter if there is no GPU."""

import importlib.util
import os
import sys
import types
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

ops = types.ModuleType("rmsnorm_mlp._ops")  # a build writes the real one
ops.add_op_namespace_prefix = "rmsnorm_mlp_sources::{}".format
sys.modules[ops.__name__] = ops
sys.path.insert(0, str(Path(__file__).parents[1] / "torch-ext"))


def pytest_runtest_setup():
    if importlib.util.find_spec("triton") is None:
        pytest.skip("needs Triton, which has wheels for Linux only")


@pytest.fixture(autouse=True)
def _loop_bounds_in_triton_3_6(monkeypatch):
    """Its interpreter calls `int()` on an array of one element, which NumPy 2.4 refuses."""
    triton = pytest.importorskip("triton")
    if triton.__version__.startswith("3.6.") and not torch.cuda.is_available():
        from triton.runtime import interpreter

        patch_tensor = interpreter._patch_lang_tensor

        def repaired(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        monkeypatch.setattr(interpreter, "_patch_lang_tensor", repaired)
