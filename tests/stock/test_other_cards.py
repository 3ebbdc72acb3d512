"""On a card where a kernel can't be faster, the stock code runs."""

import sys
from unittest.mock import patch

import pytest
import torch
from accuracy import DEVICE
from stock_cases import assert_as_stock, launches, load

from kernelgen.templates.package._support import backend
from kernelgen.templates.package.loss import chunks

pytestmark = pytest.mark.filterwarnings("ignore:Running PyTorch code")


def shipped(module, name):
    """The file `name` of the package that gave `module` its class."""
    return sys.modules[f"{type(module).__module__.rpartition('.')[0]}.{name}"]


@pytest.mark.parametrize(
    ("capability", "hip", "expected"),
    [((7, 5), None, False), ((8, 0), None, True), ((12, 0), None, True), ((9, 4), "6.4", True)],
)
def test_triton_has_tensor_cores_from_ampere_on(capability, hip, expected):
    with (
        patch.multiple(backend, INTERPRETED=False, _capability=lambda device: capability),
        patch.object(torch.version, "hip", hip),
    ):
        assert backend.has_tensor_cores(0) == expected


@pytest.mark.thorough
@pytest.mark.xdist_group("stock")
@pytest.mark.parametrize(
    ("recipe", "path", "with_dot", "without"),
    [
        ("decoder-layer", "model.layers.0", {"attend_span"}, "project_row"),
        ("moe-experts", "model.layers.0.mlp", {"multiply_rows", "sum_outer_products"}, "stream_up"),
    ],
)
def test_without_tensor_cores_no_kernel_that_needs_them_runs(
    written, recipe, path, with_dot, without
):
    models = load(written(recipe))
    with launches() as usual:
        assert_as_stock(models)
    support = shipped(models[0].get_submodule(path), "_support.backend")
    with patch.object(support, "has_tensor_cores", lambda device: False), launches() as ran:
        assert_as_stock(models)
    assert with_dot <= set(usual) and not with_dot & set(ran) and without in ran


def test_torch_is_asked_whether_its_matmul_writes_float32():
    def matmul(total, a, b):
        torch.addmm(total, a, b, torch.float32, out=total)

    chunks._try_float32_output.cache_clear()
    with patch.object(chunks, "_matmul_into", matmul):  # which has no special case for a CPU
        found = chunks._try_float32_output(torch.device(DEVICE), torch.float16)
    chunks._try_float32_output.cache_clear()
    assert found == (DEVICE == "cuda")


@pytest.mark.thorough
@pytest.mark.xdist_group("stock")
def test_without_that_matmul_the_loss_is_the_stock_one(written):
    models = load(written("fused-loss"))
    own_chunks = shipped(models[0].fused_loss, "loss.chunks")
    with patch.object(own_chunks, "has_float32_output", lambda *_: False), launches() as ran:
        assert_as_stock(models)
    assert not ran
