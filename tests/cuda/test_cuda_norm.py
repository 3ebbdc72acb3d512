from functools import partial

import pytest
import torch
from accuracy import DEVICE, assert_matches, random

DTYPES = [torch.float32, torch.float16, torch.bfloat16]

# One worker, so that it compiles once.
pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("cuda-bodies")]


def compare(bodies, x, weight, bias=None, eps=1e-6, centered=False, **variant):
    """Through the op that a project would ship for this variant."""
    if centered or bias is not None:
        op, tensors, variant = "layer_norm", (x, weight, bias), variant | {"centered": centered}
    else:
        op, tensors = "rms_norm", (x, weight)
    folder = getattr(bodies, op)
    pair = (getattr(module, op) for module in (folder, folder.reference))
    assert_matches(*(partial(f, eps=eps, **variant) for f in pair), *tensors)


# Each way of laying a row over threads, and the widths on either side of a change of way.
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "shape",
    [
        *[(0, 16), (1, 7), (1100, 8), (9, 12), (2, 137, 128), (5, 512), (5, 520), (37, 576)],
        *[(5, 1024), (3, 4096), (5, 4097), (5, 5120), (3, 8192), (5, 8200), (2, 32768)],
    ],
    ids=str,
)
def test_every_width(bodies, shape, dtype):
    compare(bodies, random(*shape, dtype=dtype), random(shape[-1], dtype=dtype), cast_first=True)


def test_a_width_of_one(bodies):
    compare(bodies, 1e-3 * random(5, 1), random(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [47, 96, 768])
@pytest.mark.parametrize(
    ("weighted", "biased", "variant"),
    [(0, 0, {}), (1, 0, {"offset": 1.0}), (0, 1, {"centered": True}), (1, 1, {"centered": True})],
)
def test_variants(bodies, weighted, biased, variant, width, dtype):
    weight = random(width, dtype=dtype) if weighted else None
    bias = random(width, dtype=dtype, seed=1) if biased else None
    compare(bodies, random(23, width, dtype=dtype) + 3, weight, bias, **variant)


@pytest.mark.parametrize("cast_first", [False, True])
@pytest.mark.parametrize("width", [30, 128])
@pytest.mark.parametrize(("dtype", "other"), [*zip(DTYPES, DTYPES[1:] + DTYPES[:1], strict=True)])
def test_parameters_of_another_dtype(bodies, dtype, other, width, cast_first):
    x, weight = random(9, width, dtype=dtype), random(width, dtype=other)
    compare(bodies, x, weight, cast_first=cast_first)
    compare(bodies, x, weight, random(width, seed=1, dtype=other), cast_first=cast_first)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_the_cast_comes_before_the_weight_when_asked(bodies, dtype):
    x, weight = random(4, 256, dtype=dtype), random(256, dtype=dtype)
    unit = bodies.rms_norm.rms_norm(x, None, 1e-6)
    assert torch.equal(bodies.rms_norm.rms_norm(x, weight, 1e-6, cast_first=True), unit * weight)
    assert not torch.equal(bodies.rms_norm.rms_norm(x, weight, 1e-6), unit * weight)


@pytest.mark.parametrize("dtype", DTYPES)
def test_unaligned_memory(bodies, dtype):
    x, weight = random(129, dtype=dtype), random(65, dtype=dtype)
    compare(bodies, x[1:].view(2, 64), weight[:64])
    compare(bodies, x[:128].view(2, 64), weight[1:])


def test_an_eps_of_zero_leaves_the_weight_gradient_finite(bodies):
    compare(bodies, random(3, 64), random(64), eps=0.0)


@pytest.mark.parametrize(
    ("x", "weight", "message"),
    [
        (lambda: random(4, 8).t(), lambda: None, "contiguous"),
        (lambda: random(4, 8).double(), lambda: None, "bfloat16, float16 or float32"),
        (lambda: random(4, 8), lambda: random(7), "Expected 8 values, not 7"),
        (lambda: random(4, 0), lambda: None, "rows of 0"),
    ],
)
def test_the_op_refuses_what_it_would_misread(bodies, x, weight, message):
    with pytest.raises(RuntimeError, match=message):
        bodies.rms_norm.kernel.forward(x(), weight(), 1e-6, 0.0, False)


def test_compiles_whole_for_two_lengths(bodies):
    norm, reference = bodies.rms_norm.rms_norm, bodies.rms_norm.reference.rms_norm
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x, w: norm(x, w, 1e-6), fullgraph=True, backend=backend)
    for rows in (3, 5):
        plain = partial(reference, eps=1e-6)
        assert_matches(compiled, plain, random(rows, 32), random(32))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40_001, 128), (3001, 1024), (700, 4097)], ids=str)
def test_more_rows_than_the_gpu_holds_at_once(bodies, shape):
    x, weight = random(*shape, dtype=torch.bfloat16), random(shape[-1], dtype=torch.bfloat16)
    compare(bodies, x, weight, weight.flip(0), centered=True)


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(bodies):
    def run(x):
        x = x.detach().requires_grad_()
        y = bodies.rms_norm.rms_norm(x, random(256, dtype=x.dtype), 1e-6)
        return y[-16:], torch.autograd.grad(y, x, x.detach().flip(1))[0][-16:]

    x = torch.randn(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda")
    assert all(map(torch.equal, run(x), run(x[-16:])))


@pytest.mark.gpu
def test_a_weight_left_on_the_cpu_is_an_error(bodies):
    with pytest.raises(RuntimeError, match="one CUDA device"):
        bodies.rms_norm.rms_norm(random(2, 8), torch.ones(8), 1e-6)
