import pytest
import torch
from accuracy import DEVICE, DTYPES, assert_matches, linear, random

from kernelgen.templates.package.mlp import activate, project, reference, tuning
from kernelgen.templates.package.norm_mlp import norm_project
from kernelgen.templates.package.rms_norm.reference import rms_norm


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", reference.ACTIVATIONS)
def test_each_gated_activation(kind, dtype):
    assert_matches(
        lambda x: activate(x, kind, gated=True),
        lambda x: reference.activate(x, kind, gated=True),
        3 * random(2, 3, 2 * 600, dtype=dtype),
    )


@pytest.mark.parametrize("shape", [(0, 8), (5, 7)])
@pytest.mark.parametrize("separate_up", [False, True])
def test_plain_activations_and_separate_halves(shape, separate_up):
    assert_matches(
        lambda x, up: activate(x, "silu", up=up),
        lambda x, up: reference.activate(x, "silu", up),
        random(*shape),
        random(*shape, seed=1) if separate_up else None,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [0, 1, 5, 17, 515])
@pytest.mark.parametrize(
    ("kind", "gated", "biased", "k"),
    [
        ("silu", True, False, 576),
        ("gelu", True, True, 48),
        (None, False, True, 7),
        ("relu", False, False, 560),
    ],
)
def test_projection_on_every_path(kind, gated, biased, k, rows, dtype):
    assert_matches(
        lambda x, w, b: project(x, linear(w, b), kind, gated=gated),
        lambda x, w, b: reference.project(x, w, b, kind, gated),
        random(1, rows, k, dtype=dtype),
        random(2 * 72, k, dtype=dtype) / k**0.5,
        random(2 * 72, dtype=dtype) if biased else None,
        grad=False,
    )


def compare_gated(rows, n, k, dtype, biased=True):
    assert_matches(
        lambda x, w, b: project(x, linear(w, b), "silu", gated=True),
        lambda x, w, b: reference.project(x, w, b, "silu", True),
        random(2, rows // 2, k, dtype=dtype),
        random(2 * n, k, dtype=dtype) / k**0.5,
        random(2 * n, dtype=dtype) if biased else None,
        grad=False,
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_gated_projection_that_fills_the_card(dtype):
    # Two bands of tiles, the second one short.
    rows, n, k = (3962, 3064, 200) if DEVICE == "cuda" else (2200, 120, 72)
    device = random(1).get_device()
    if not tuning.fills_the_card(rows, n, k, device):
        pytest.skip("this card leaves it to cuBLAS")
    compare_gated(rows, n, k, dtype)
    compare_gated(rows - 130, n, k, dtype)  # a second call goes straight to the compiled kernel


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("biased", [False, True])
def test_a_gated_projection_that_cublas_takes_in_halves(biased, dtype):
    rows, n, k = 2048, 8, tuning.WIDEST + 8
    assert tuning.wants_halves(rows, k)
    compare_gated(rows, n, k, dtype, biased)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "grad"), [(1, False), (1, True), (3, False)])
def test_norm_and_projection(rows, grad, dtype):
    weight = random(80, 300, dtype=dtype) / 16
    assert_matches(
        lambda x, s: norm_project(x, s, 1e-6, linear(weight), "silu", gated=True, offset=1.0),
        lambda x, s: reference.project(
            rms_norm(x, s, 1e-6, offset=1.0), weight.to(x.dtype), None, "silu", True
        ),
        100 * random(rows, 300, dtype=dtype),
        random(300, dtype=dtype),
        grad=grad,
    )


def hook(layer):
    layer.register_forward_hook(lambda module, args, output: 2 * output)


def pre_hook(layer):
    layer.register_forward_pre_hook(lambda module, args: 2 * args[0])


def replace_forward(layer):
    inner = layer.forward
    layer.forward = lambda x: 2 * inner(x)


@pytest.mark.parametrize("double", [hook, pre_hook, replace_forward])
def test_a_layer_that_does_more_than_its_weight_is_called(double):
    x, layer = random(1, 16), linear(random(8, 16))
    before = project(x, layer)
    double(layer)
    torch.testing.assert_close(project(x, layer), 2 * before)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.thorough
def test_compiles_whole_for_one_token_and_for_more(grad):
    up, down, scale = linear(random(32, 16) / 4), linear(random(16, 16) / 4), random(16)

    def plain(x):
        hidden = rms_norm(x, scale, 1e-6)
        hidden = reference.project(hidden, up.weight.to(x.dtype), None, "silu", True)
        return reference.project(hidden, down.weight.to(x.dtype))

    compiled = torch.compile(
        lambda x: project(norm_project(x, scale, 1e-6, up, "silu", gated=True), down),
        fullgraph=True,
        backend="inductor" if DEVICE == "cuda" else "aot_eager",
    )
    for rows in (1, 5):
        assert_matches(compiled, plain, random(rows, 16), grad=grad)
