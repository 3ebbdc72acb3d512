import os

import pytest
import torch
from hypothesis import settings

from kernelgen.compat.triton import speed_up_interpreter

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers are the parallelism
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
    speed_up_interpreter()

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _one_import_for_all_checks():
    from kernelgen.checks import warm_worker

    with warm_worker():
        yield


@pytest.fixture(scope="session")
def rmsnorm_project(tmp_path_factory):
    """What `kernelgen new rmsnorm` writes. Copy it before editing."""
    import kernelgen

    return kernelgen.new("rmsnorm", out=tmp_path_factory.mktemp("new") / "rmsnorm").root


@pytest.fixture(scope="session")
def fusion_project(tmp_path_factory):
    """What the standard `kernelgen fuse` writes. Copy it before editing."""
    import kernelgen

    selectors = ["RMSNorm:*.post_attention_layernorm", "MLP:*.mlp"]
    return kernelgen.fuse(selectors, out=tmp_path_factory.mktemp("fuse") / "rmsnorm-mlp").root
