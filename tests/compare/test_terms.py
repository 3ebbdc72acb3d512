"""The floor under a gradient that is zero, or a small difference of large terms."""

import pytest
import torch
from torch.nn import functional as F

from kernelgen.compare.outcomes import Failed
from kernelgen.compare.tensors import normal
from kernelgen.compare.tolerance import Reference, judge

EPS = torch.finfo(torch.float32).eps


def of_a_lone_key(dtype, scale):
    """One key takes all the weight, so its gradient is the difference of two equal sums."""
    q, k, v, dy = (normal((1, 1, 1, 16), seed, "cpu").to(dtype) for seed in range(4))
    k.requires_grad_()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = F.scaled_dot_product_attention(q, k, v)
    return {"output": y.detach(), "gradient of k": torch.autograd.grad(y, k, dy * scale)[0]}


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e6])
def test_a_zero_gradient_may_be_off_by_the_rounding_of_its_terms_and_no_more(scale):
    stock = of_a_lone_key(torch.float32, scale)
    assert not stock["gradient of k"].any()

    def judged(name, error):
        got = stock | {name: stock[name] + error}
        return judge(got, lambda _: Reference(stock, of_a_lone_key(torch.float64, scale)))

    assert 0 < judged("gradient of k", EPS * scale) <= 1
    with pytest.raises(Failed, match="gradient of k is off"):
        judged("gradient of k", 200 * EPS * scale)
    with pytest.raises(Failed, match="output is off"):
        judged("output", 200 * EPS)
