"""An MLP with LoRAs of two ranks. The number of rows chooses the kernels."""

from accuracy import HALF, assert_matches, random

from package._support.projection import Lora, Projection
from package.decoder import branch, reference


def compare(rows, grad):
    def inputs(x, a, b, down_a, down_b):
        first = Projection(gate.to(x.dtype)), Projection(up.to(x.dtype), None, Lora(a, b, keep, 2))
        last = Projection(down.to(x.dtype), None, Lora(down_a, down_b, None, 0.5))
        return reference.Inputs(x, first, last, residual=x)

    gate, up, down = (random(128, 128, dtype=HALF, seed=seed) / 16 for seed in range(3))
    keep, settings = random(rows, 128, seed=3) > -1, reference.Settings(None, "silu", True)
    assert_matches(
        lambda *tensors: branch.compute(settings, inputs(*tensors)),
        lambda *tensors: reference.branch(settings, inputs(*tensors)),
        random(rows, 128, dtype=HALF),
        *(random(*shape, dtype=HALF) / 8 for shape in [(8, 128), (128, 8), (16, 128), (128, 16)]),
        grad=grad,
    )


def test_one_token():
    compare(1, grad=False)


def test_a_few_tokens():
    compare(5, grad=False)


def test_training():
    compare(70, grad=True)
