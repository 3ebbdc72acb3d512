import torch
from accuracy import HALF, assert_matches, random

from rmsnorm_mlp.mlp import activation_kernel, reference

X, UP, DY = (random(37, 200, dtype=HALF, seed=seed) for seed in range(3))


def test_activation_forward():
    assert_matches(
        lambda x, up: activation_kernel.forward(x, up, "silu", False),
        lambda x, up: reference.activate(x, "silu", up),
        X,
        UP,
        grad=False,
    )


def test_activation_backward():
    def plain(dy, *inputs):
        x, up = (tensor.detach().requires_grad_() for tensor in inputs)
        return torch.autograd.grad(reference.activate(x, "silu", up), (x, up), dy)

    assert_matches(
        lambda dy, x, up: tuple(activation_kernel.backward(dy, x, up, "silu", False)),
        plain,
        DY,
        X,
        UP,
        grad=False,
    )
