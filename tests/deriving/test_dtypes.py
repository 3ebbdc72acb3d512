"""A derived kernel gives PyTorch's result in each dtype, for integers and at special values."""

import math

import pytest
import torch
from accuracy import DEVICE, DTYPES
from derived_code import op_from
from test_operations import EXPRESSIONS, op_for

from kernelgen.plan.probing import NoMatch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of overflows

JUMPS = [
    "x.masked_fill(x == -9999.0, 0.0), (x > 0.3) * x, (x <= limit) * x, (x >= scalar) * x",
    "(x * 0.1 > 1) * x, (x * 3 + 0.75).floor(), (x * 0.3).round(), (x * x - 2).sign() * x",
    "(x * x).isfinite() * x, (x * 1e-4).bool() * x, F.hardshrink(x, 0.3), (x == ids) * x",
    "(x.float() * 3 > 0.9) * x, (x * 3).float().ceil(), x.floor(), x.clamp(-limit, 0.3)",
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, -3.0, 89.0, -89.0, 1e-30, 1e12, -1e12]
SPECIAL += [math.inf, -math.inf, math.nan]


def op_of(expressions):
    return op_from(
        f"""
        def op(x, ids, others, scalar, limit, pad):
            return {expressions}, x * ids * others * scalar
        def example():
            ids, x, scalar = torch.arange(12), torch.randn(12), torch.tensor(0.3)
            return dict(x=x, ids=ids, others=ids.flip(0), scalar=scalar, limit=0.3, pad=3)
        """
    )


@pytest.mark.parametrize("expressions", JUMPS)
def test_a_jump_is_where_pytorch_has_it_for_every_16_bit_value(expressions):
    module = op_of(expressions)
    for dtype in DTYPES[1:]:
        x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(dtype)
        ids = x.float().nan_to_num(0, 0, 0).clamp(-1e9, 1e9).long() + 1
        given = x, ids, ids, torch.tensor(0.3, device=DEVICE), 0.3, 3
        found, wanted = module.op(*given)[:-1], module.plain(*given)[:-1]
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "body",
    ["(ids - others) * x", "(ids == others) * x", "(ids > 2**24) * x", "(ids.floor() * 2) * x"],
)
def test_steps_in_integers_stay_in_pytorch(body):
    with pytest.raises(NoMatch, match="integers"):
        op_of(body)


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
@pytest.mark.parametrize("pad", [3, 2**24])
def test_large_integers_are_converted_and_compared_as_in_pytorch(pad):
    module = op_of("(ids == pad) * x, (ids != 0) * x, ids * x, ids / others, (ids > 0.5) * x")
    ids = torch.tensor([0, 3, 2**24, 2**24 + 1, 2**40 + 1, -(2**31)], device=DEVICE)
    given = torch.ones(6, device=DEVICE), ids, ids + 1, torch.tensor(0.3, device=DEVICE), 0.3, pad
    torch.testing.assert_close(module.op(*given), module.plain(*given), rtol=1e-6, atol=0)


@pytest.mark.thorough
@pytest.mark.parametrize("expressions", EXPRESSIONS)
def test_infinities_and_nan_come_out_as_in_pytorch(expressions, monkeypatch):
    # With AVX-512, oneDNN makes gelu(inf) NaN, where PyTorch's own kernel gives inf.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    module, values = op_for(expressions), torch.tensor(SPECIAL, device=DEVICE)
    pairs = torch.cartesian_prod(values, values)[None].repeat(2, 1, 2)  # (2, pairs, 4)
    x, y, w = pairs, pairs.flip(-1), torch.tensor([0.5, -2.0, 0.0, 1.0], device=DEVICE)
    given = x, y, y, w, x > y
    found, wanted = module.op(*given), module.plain(*given)
    if "sinh" in expressions:  # on a CPU, PyTorch's vector code overflows at 89, short of 2.2e38
        wanted = [y.float() for y in module.plain(*[t.double() for t in given[:-1]], given[-1])]
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=2e-5, equal_nan=True)
