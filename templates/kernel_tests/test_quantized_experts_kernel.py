import torch
from accuracy import HALF, assert_matches, random

from package._support.projection import Projection
from package.experts import Gate, kernel, reference
from package.quantized import experts_kernel
from package.quantized.fp8 import fp8_layer

EXPERTS, HIDDEN, INNER, BLOCK = 4, 128, 96, 32


def weights(n, k):
    """In FP8, and what they stand for."""
    values = random(EXPERTS, n, k).to(torch.float8_e4m3fn)
    scales = random(EXPERTS, n // BLOCK, k // BLOCK) / k**0.5
    layer = fp8_layer(values, scales, (BLOCK, BLOCK))
    dense = values.float() * scales.repeat_interleave(BLOCK, 1).repeat_interleave(BLOCK, 2)
    return layer._replace(weight=layer.packing.tensors[0]), dense


def compare(body, tokens):
    shares, index = random(tokens, EXPERTS).softmax(-1).topk(2)
    (up, dense_up), (down, dense_down) = weights(2 * INNER, HIDDEN), weights(HIDDEN, INNER)
    packed, dense = (up, down), (dense_up, dense_down)
    assert_matches(
        lambda x, shares: body.forward(x, index, shares, *packed, Gate("silu")),
        lambda x, shares: reference.mix(
            x, index, shares, *(Projection(weight.to(x)) for weight in dense), Gate("silu")
        ),
        random(tokens, HIDDEN, dtype=HALF),
        shares.to(HALF),
        grad=False,
    )


def test_a_few_tokens_stream_the_weights():
    compare(experts_kernel, 2)


def test_many_tokens_are_sorted_by_expert():
    compare(kernel, 130)
