import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from kernelgen.checks.harness.tolerance import Reference, in_float64, judge
from kernelgen.checks.harness.verdict import Failed


def judged(got, stock, exact):
    return judge({"output": got}, lambda _: Reference({"output": stock}, {"output": exact}))


@given(st.integers(2, 1000), st.integers(-20, 20))
def test_the_bound_is_twice_the_stock_error_plus_eight_ulps(own_ulps, exponent):
    exact = torch.tensor([2.0**exponent], dtype=torch.float64)

    def off_by(ulps):
        return (exact * (1 + ulps * torch.finfo(torch.float32).eps)).float()

    assert judged(off_by(2 * own_ulps + 8), off_by(own_ulps), exact) == 1
    with pytest.raises(Failed, match=r"is off by .*; the bound is"):
        judged(off_by(2 * own_ulps + 9), off_by(own_ulps), exact)


@pytest.mark.parametrize(
    "got, message",
    [
        (torch.tensor([1, torch.nan]), "NaN"),
        (torch.tensor([1, torch.inf]), "infinity"),
        (torch.ones(1, 2), r"shape \(1, 2\)"),
        (torch.ones(2).double(), "float64"),
    ],
)
def test_what_no_bound_excuses(got, message):
    with pytest.raises(Failed, match=message):
        judged(got, torch.ones(2), torch.ones(2).double())


def test_float64_undoes_the_casts_inside_a_stock_norm():
    x = torch.randn(4, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    norm = LlamaRMSNorm(64).double()
    exact = x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()
    with in_float64():
        assert (norm(x) - exact).abs().max() < 1e-14
    assert (norm(x) - exact).abs().max() > 1e-9
    assert torch.get_default_dtype() == torch.float32
