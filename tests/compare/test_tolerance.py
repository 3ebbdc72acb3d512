import math
from contextlib import nullcontext

import accuracy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from kernelgen.compare.exact import in_float64
from kernelgen.compare.outcomes import Failed, StockFailed
from kernelgen.compare.tolerance import Reference, judge, require_usable


def judged(got, stock, exact):
    return judge({"output": got}, lambda _: Reference({"output": stock}, {"output": exact}))


@given(st.integers(2, 1000), st.integers(-20, 20))
def test_the_bound_is_twice_the_stock_error_plus_four_ulps(own_ulps, exponent):
    exact = torch.tensor([2.0**exponent], dtype=torch.float64)

    def off_by(ulps):
        return (exact * (1 + ulps * torch.finfo(torch.float32).eps)).float()

    assert judged(off_by(2 * own_ulps + 4), off_by(own_ulps), exact) == 1
    with pytest.raises(Failed, match=r"is off by .*; the bound is"):
        judged(off_by(2 * own_ulps + 5), off_by(own_ulps), exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@given(own_ulps=st.integers(0, 6), ulps=st.integers(0, 18), exponent=st.integers(-8, 8))
def test_a_projects_own_tests_give_the_same_verdict(dtype, own_ulps, ulps, exponent):
    x = torch.tensor([2.0**exponent], dtype=dtype)

    def off_by(ulps):
        factor = 1 + ulps * torch.finfo(dtype).eps
        return lambda x: x if x.dtype == torch.float64 else (x.double() * factor).to(dtype)

    right = ulps <= 2 * own_ulps + (4 if dtype == torch.float32 else 2)
    with nullcontext() if right else pytest.raises(Failed):
        judged(off_by(ulps)(x), off_by(own_ulps)(x), x.double())
    with nullcontext() if right else pytest.raises(AssertionError):
        accuracy.assert_matches(off_by(ulps), off_by(own_ulps), x, grad=False)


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


def test_a_stock_result_whose_length_depends_on_rounding_is_no_reference():
    with pytest.raises(StockFailed, match="shape"):
        require_usable(Reference({"audio": torch.ones(4)}, {"audio": torch.ones(5).double()}))


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (torch.sigmoid, [math.exp(-60), 0.0]),
        (nn.functional.sigmoid, [math.exp(-60), 0.0]),
        (nn.Sigmoid(), [math.exp(-60), 0.0]),
        (lambda x: x.softmax(0), [math.exp(-60), -math.exp(-60)]),
        (nn.Softmax(-1), [math.exp(-60), -math.exp(-60)]),
        (lambda x: torch.softmax(x, dim=0, dtype=torch.float32), [math.exp(-60), -math.exp(-60)]),
    ],
)
def test_the_exact_gradient_survives_saturation(function, wanted):
    logits = torch.tensor([60.0, 0.0], dtype=torch.float64, requires_grad=True)
    with in_float64():
        (gradient,) = torch.autograd.grad(function(logits)[0], logits)
    assert gradient.tolist() == pytest.approx(wanted, rel=1e-12, abs=0)


def test_the_exact_softmax_has_pytorchs_gradient_with_ties_and_masks():
    x = torch.tensor([[1.0, 1.0, -math.inf], [0.5, -2.0, 3.0]]).double().requires_grad_()
    dy = torch.arange(6.0).double().view(2, 3)
    with in_float64():
        exact = x.softmax(-1)
    torch.testing.assert_close(exact, x.softmax(-1))
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (exact, x.softmax(-1))))


def test_infinity_is_right_only_where_the_exact_value_rounds_to_it():
    exact = torch.tensor([-75697.0, 60000.0], dtype=torch.float64)
    stock = torch.tensor([-65000.0, 60000.0], dtype=torch.float16)  # finite by its own error

    def judged(*values):
        got = {"y": torch.tensor(values, dtype=torch.float16)}
        return judge(got, lambda _: Reference({"y": stock}, {"y": exact}))

    assert judged(-torch.inf, 60000) == 0
    for wrong in [(torch.inf, 60000), (torch.nan, 60000), (-torch.inf, torch.inf), (-torch.inf, 0)]:
        with pytest.raises(Failed):
            judged(*wrong)
