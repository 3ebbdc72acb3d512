"""Comparing a kernel with its PyTorch reference, by the same bound as `kernelgen check`."""

import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter truncates to bfloat16 where a GPU rounds.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])]
HALF = DTYPES[-1]
# The order of a sum shows in float32, and 16 bits hide it.
FLOOR_ULPS = {torch.float32: 4, torch.float16: 2, torch.bfloat16: 2}


def random(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed + len(shape) + sum(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def linear(weight, bias=None):
    layer = nn.Linear(*weight.shape[::-1], bias=bias is not None, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def results(function, tensors, grad):
    """The outputs, then the gradient of each tensor if `grad`."""
    leaves = [t if t is None else nn.Parameter(t.detach(), grad) for t in tensors]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if not grad:
        return outputs
    upstream = [random(*y.shape, seed=9).bfloat16().to(y.dtype) for y in outputs]
    return outputs + list(
        torch.autograd.grad(outputs, [t for t in leaves if t is not None], upstream)
    )


def bound(plain, exact):
    """Twice the reference's own error against float64, plus a few ulps of the largest value."""
    floor = 0.0
    if plain.dtype in FLOOR_ULPS:
        info = torch.finfo(plain.dtype)
        floor = FLOOR_ULPS[plain.dtype] * info.eps * exact.abs().max().clamp(min=info.tiny)
    return 2 * (plain - exact).abs().max() + floor


def assert_matches(kernel, reference, *tensors, grad=True):
    exact = results(reference, [t if t is None else t.double() for t in tensors], grad)
    plain = results(reference, tensors, grad)
    found = results(kernel, tensors, grad)
    assert len(found) == len(plain)
    for index, (ours, theirs, truth) in enumerate(zip(found, plain, exact)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if truth.numel():
            assert (ours - truth).abs().max() <= bound(theirs, truth), f"result {index}"
