import pytest
import torch
from accuracy import DEVICE, DTYPES, assert_matches, random
from torch import nn

from kernelgen.templates.package.attention import reference, split_heads

HEADS = [6, 2, 2]


def pair(size, rotary, widths, angle_batch=2, tokens=5, dtype=torch.float32, **variant):
    cos, sin = (random(angle_batch, tokens, rotary, dtype=dtype, seed=i) for i in range(2))
    weights = [w and nn.Parameter(random(w, dtype=dtype, seed=i)) for i, w in enumerate(widths)]

    def kernel(qkv, *weights):
        return split_heads(qkv, cos, sin, HEADS, *weights, 1e-6, **variant)

    def plain(qkv, *weights):
        parts = reference.split_heads(qkv, cos, sin, *weights, HEADS, 1e-6, **variant)
        return *(part.transpose(1, 2) for part in parts[:3]), *(g.flatten(2) for g in parts[3:])

    return kernel, plain, random(2, tokens, sum(HEADS) * size, dtype=dtype), *weights


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "variant",
    [
        {"size": 16, "rotary": 16, "widths": (None, None), "angle_batch": 1},
        {"size": 24, "rotary": 12, "widths": (None, None)},
        {"size": 32, "rotary": 32, "widths": (32, 32)},
        {"size": 24, "rotary": 24, "widths": (24, 24), "offset": 1.0, "tokens": 1},
        {"size": 16, "rotary": 16, "widths": (96, 32)},
        {"size": 16, "rotary": 8, "widths": (None, None), "angles": "pairs", "tokens": 2},
        {"size": 24, "rotary": 12, "widths": (24, 24), "pairs": "adjacent", "tokens": 2},
        {"size": 16, "rotary": 12, "widths": (16, 16), "pairs": "unzipped", "tokens": 2},
        {"size": 16, "rotary": 4, "widths": (16, 16), "gated": True, "tokens": 2},
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_variants(variant, dtype, grad):
    assert_matches(*pair(**variant, dtype=dtype), grad=grad)


def test_inference_gives_k_and_v_as_a_cache_holds_them():
    kernel, _, qkv, *weights = pair(16, 16, (None, None))
    _, k, v = kernel(qkv, *weights)
    assert k.is_contiguous() and v.is_contiguous()


@pytest.mark.parametrize(
    ("widths", "gated"), [((None, None), False), ((16, 16), False), ((16, 16), True)]
)
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.thorough
def test_compiles_whole(widths, gated, grad):
    _, plain, qkv, *weights = pair(16, 16, widths, gated=gated)
    cos, sin = (random(2, 5, 16, seed=i) for i in range(2))
    compiled = torch.compile(
        lambda qkv: split_heads(qkv, cos, sin, HEADS, *weights, 1e-6, gated=gated),
        fullgraph=True,
        backend="inductor" if DEVICE == "cuda" else "aot_eager",
    )
    with torch.set_grad_enabled(grad):
        assert_matches(compiled, lambda qkv: plain(qkv, *weights), qkv, grad=grad)
