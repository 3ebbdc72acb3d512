import pytest
import torch
from accuracy import assert_matches, linear, random

from kernelgen.templates.package.mlp import reference
from kernelgen.templates.package.rms_norm.reference import rms_norm

DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# One worker, so that it compiles once.
pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("cuda-bodies")]


def compare_activation(bodies, kind, x, up=None, gated=False):
    assert_matches(
        lambda x, up: bodies.mlp.activate(x, kind, up=up, gated=gated),
        lambda x, up: reference.activate(x, kind, up, gated).to(x.dtype),
        x,
        up,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
def test_each_gated_activation(bodies, kind, dtype):
    compare_activation(bodies, kind, 3 * random(2, 3, 2 * 600, dtype=dtype), gated=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("shape", [(0, 8), (5, 14), (3, 24), (8, 130)], ids=str)
def test_activations_of_awkward_shapes(bodies, shape, dtype):
    x = random(*shape, dtype=dtype)
    compare_activation(bodies, "silu", x)
    compare_activation(bodies, "silu", x, gated=True)
    compare_activation(bodies, "silu", x, random(*shape, dtype=dtype, seed=1))
    compare_activation(bodies, "silu", x, random(*shape, seed=1))


@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
def test_far_out_gates_stay_finite_and_a_nan_stays(bodies, kind):
    x = random(8)
    x[:4] = torch.tensor([-6e4, -100, 100, 6e4])
    compare_activation(bodies, kind, x)
    assert bodies.mlp.activate(x * torch.nan, kind).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [0, 1, 2, 9, 16, 17])
@pytest.mark.parametrize(
    ("kind", "gated", "biased", "outputs", "width"),
    [
        ("silu", True, False, 2 * 43, 576),
        ("gelu", True, True, 2 * 9, 48),
        ("relu", False, True, 19, 4104),
        (None, False, False, 6, 12),
        (None, False, True, 5, 7),
    ],
)
def test_projection_on_every_path(bodies, kind, gated, biased, outputs, width, tokens, dtype):
    assert_matches(
        lambda x, w, b: bodies.mlp.project(x, linear(w, b), kind, gated=gated),
        lambda x, w, b: reference.project(x, w, b, kind, gated),
        random(1, tokens, width, dtype=dtype),
        random(outputs, width, dtype=dtype) / width**0.5,
        random(outputs, dtype=dtype) if biased else None,
        grad=False,
    )


@pytest.mark.parametrize("tokens", [1, 4])
def test_projection_of_unaligned_memory(bodies, tokens):
    assert_matches(
        lambda x, w: bodies.mlp.project(x, linear(w)),
        reference.project,
        random(1 + tokens * 32, dtype=torch.float16)[1:].view(tokens, 32),
        random(8, 32, dtype=torch.float16),
        grad=False,
    )


@pytest.mark.parametrize(
    ("dtype", "scale_dtype"), [*zip(DTYPES, DTYPES, strict=True), DTYPES[::-2]]
)
@pytest.mark.parametrize("width", [301, 1024])
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_norm_and_projection_in_one_launch(bodies, offset, width, dtype, scale_dtype):
    fused = bodies.norm_mlp.norm_project
    assert_matches(
        lambda x, s, w: fused(x, s, 1e-6, linear(w), "silu", gated=True, offset=offset),
        lambda x, s, w: reference.project(
            rms_norm(x, s, 1e-6, offset=offset), w, None, "silu", True
        ),
        100 * random(1, width, dtype=dtype),
        random(width, dtype=scale_dtype),
        random(2 * 21, width, dtype=dtype) / 32,
        grad=False,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_launches_that_overlap_give_what_waiting_for_each_gives(bodies, tokens):
    x, scale = random(tokens, 1024, dtype=torch.bfloat16), random(1024, dtype=torch.bfloat16)
    up, down = (linear(random(*s, dtype=x.dtype) / 32) for s in [(6144, 1024), (1024, 3072)])

    def layers(wait):
        y = x
        for _ in range(20):
            y = bodies.norm_mlp.norm_project(y, scale, 1e-6, up, "silu", gated=True)
            wait()
            y = bodies.mlp.project(y, down)
            wait()
            y = bodies.rms_norm.rms_norm(y, scale, 1e-6)
            wait()
        return y

    layers(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # on a stream of its own, with no host time between launches
        replayed = layers(lambda: None)
    x.copy_(x.flip(1))
    graph.replay()
    assert torch.equal(replayed, layers(torch.cuda.synchronize))
