"""The layer's own ops against PyTorch, for the variants that a twin is too small to reach."""

import accuracy
import pytest
import torch
from torch import nn
from torch._inductor import config as inductor

from kernelgen.templates.package._support.projection import Projection
from kernelgen.templates.package.decoder import (
    Around,
    branch,
    describe,
    project_together,
    reference,
    run,
)
from kernelgen.templates.package.decoder.layer_norms import LayerNorm
from kernelgen.templates.package.decoder.reference import Inputs
from kernelgen.templates.package.decoder.rms_norms import RmsNorm
from kernelgen.templates.package.mlp import tuning
from kernelgen.templates.package.rms_norm import rms_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NORM, GEMMA_NORM = RmsNorm(1e-6, cast_first=True), RmsNorm(1e-6, offset=1.0)


def random(*shape):
    return torch.randn(shape, device=DEVICE).requires_grad_()


def layer(outputs, inputs, bias=False):
    return Projection(random(outputs, inputs), random(outputs) if bias else None)


def mlp(rows, bias, post_norm):
    x, first = random(rows, 8), (layer(12, 8, bias), layer(12, 8, bias))
    return Inputs(x, first, layer(8, 12, bias), x, random(8), random(8) if post_norm else None)


def qkv(rows):
    return Inputs(random(rows, 8), tuple(layer(n, 8, True) for n in (12, 4, 4)), scale=random(8))


def output_layer(rows):
    return Inputs(random(rows, 12), (layer(8, 12),), residual=random(rows, 8))


def assert_branch_matches(settings, inputs, grad=True):
    accuracy.assert_matches(
        lambda *tensors: branch.compute(settings, Inputs.from_flat(tensors, inputs.forms())),
        lambda *tensors: reference.branch(settings, Inputs.from_flat(tensors, inputs.forms())),
        *inputs.flat(),
        grad=grad,
    )


CASES = {
    "scaled": (lambda n: mlp(n, True, False), reference.Settings(NORM, "silu", True, gain=0.3)),
    "sandwich": (lambda n: mlp(n, False, True), reference.Settings(NORM, "gelu", True, GEMMA_NORM)),
    "centered": (
        lambda n: mlp(n, False, False),
        reference.Settings(LayerNorm(1e-6, cast_first=True), "gelu", True),
    ),
    "qkv": (qkv, reference.Settings(GEMMA_NORM)),
    "output": (output_layer, reference.Settings(gain=2.0)),
}


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 5, 1024])  # from 1024, small weights are concatenated
@pytest.mark.parametrize("name", CASES)
def test_a_branch_has_the_references_values_and_gradients(name, rows):
    torch.manual_seed(0)
    make, settings = CASES[name]
    inputs = make(rows)
    leaves = list({id(t): t for t in inputs.flat() if t is not None}.values())
    expected, got = reference.branch(settings, inputs), branch.compute(settings, inputs)
    with torch.no_grad():
        assert_close((got, branch.compute(settings, inputs)), (expected, expected))
    dy = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, leaves, dy) for y in (got, expected)))


@torch.no_grad()
def test_a_replayed_tiled_matmul_finds_the_weights_wherever_they_lie(monkeypatch):
    monkeypatch.setattr(tuning, "fills_the_card", lambda *_: True)
    torch.manual_seed(0)
    x, weights = (random(*shape).half() / 8 for shape in [(40, 64), (4, 64, 64)])
    settings = reference.Settings(None, "silu", True)
    for gate, up in [(0, 1), (0, 2), (2, 1), (1, 1)]:
        first = Projection(weights[gate]), Projection(weights[up])
        inputs = Inputs(x, first, Projection(weights[3]))
        assert_close(branch.compute(settings, inputs), reference.branch(settings, inputs))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("rows", "grad"), [(1, False), (5, False), (5, True)])
@pytest.mark.parametrize("own", [nn.Identity(), nn.Dropout(0.0), nn.Dropout(1.0), nn.Sigmoid()])
def test_layer_norms_and_a_childs_own_dropout_keep_their_order(own, rows, grad, compiled):
    torch.manual_seed(0)
    norms = [nn.LayerNorm(8, bias=False) for _ in range(2)]
    layer = nn.Sequential(norms[0], nn.Linear(8, 8), own, norms[1]).to(DEVICE)
    for norm in norms:
        nn.init.normal_(norm.weight)
    describe(layer, ["0", "3"], "LayerNorm", LayerNorm("eps"))
    x = random(rows, 8)

    def fused(x):
        steps = Around(post_norm=layer[3], residual=x).after(own)
        return run(layer[1], Around(layer[0], *steps[1:]), x)

    torch.compiler.reset()
    with torch.set_grad_enabled(grad):
        got = (torch.compile(fused, backend="eager", fullgraph=True) if compiled else fused)(x)
        expected = x + layer(x)
    assert_close(got, expected)
    if grad:
        leaves, dy = [x, *layer.parameters()], torch.randn_like(x)
        assert_close(*(torch.autograd.grad(y, leaves, dy) for y in (got, expected)))


@pytest.mark.thorough
@inductor.patch(implicit_fallbacks=False, force_disable_caches=True)
@torch.no_grad()
def test_inductor_knows_an_op_that_first_appears_after_many_residual_sums():
    """In torch 2.11, an implicit fallback there takes time that doubles with each sum."""
    torch.manual_seed(0)
    linear, weight, x = nn.Linear(8, 8, device=DEVICE), random(8), random(2, 8)

    def deep(x):
        for _ in range(40):
            x = run(linear, Around(residual=x), x)
        return rms_norm(x, weight, 1e-6)

    torch.compiler.reset()
    assert_close(torch.compile(deep, fullgraph=True)(x), deep(x))


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("count", [1, 3, 4, 7])
@torch.no_grad()
def test_any_number_of_layers_project_together(count, rows):
    x, layers = random(rows, 8), [nn.Linear(8, 2 + n, device=DEVICE) for n in range(count)]
    y, widths = project_together(x, None, layers)
    assert_close(y.split(widths, -1), tuple(layer(x) for layer in layers))


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
def test_a_branch_has_a_second_derivative():
    torch.manual_seed(0)
    make, settings = CASES["sandwich"]
    inputs = make(3)

    def second(y):
        (slope,) = torch.autograd.grad(y.square().sum(), inputs.x, create_graph=True)
        return torch.autograd.grad(slope.sum(), (inputs.x, inputs.down.weight))

    expected = second(reference.branch(settings, inputs))
    assert_close(second(branch.compute(settings, inputs)), expected)


def half(*shape, seed=0):
    values = accuracy.random(*shape, dtype=accuracy.DTYPES[1], seed=seed)
    return values / shape[-1] ** 0.5 if len(shape) == 2 and seed else values


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("kind", ["gated", "plain", "qkv"])
@pytest.mark.parametrize("rows", [17, 1030])
def test_a_short_matmul_in_16_bits_skips_cublas(rows, kind, grad):
    outer, inner = 128, 192  # the last tiles are part full
    x = half(rows, outer)
    if not tuning.tile_settings(rows, inner, outer, False, x.get_device()):
        assert DEVICE == "cuda", "the interpreter has to take the kernel"
        pytest.skip("this card leaves it to cuBLAS")
    widths = {"gated": [inner, inner], "plain": [inner], "qkv": [144, 16, 32]}[kind]
    first = [Projection(half(n, outer, seed=i), half(n, seed=i)) for i, n in enumerate(widths, 1)]
    settings, inputs = reference.Settings(), Inputs(x, tuple(first))
    if kind != "qkv":
        settings = reference.Settings(activation="gelu", gated=kind == "gated", gain=0.5)
        down = Projection(half(outer, inner, seed=4), half(outer, seed=5))
        inputs = inputs._replace(down=down, residual=half(rows, outer))
    assert_branch_matches(settings, inputs, grad)


@pytest.mark.parametrize("rows, grad", [(40, False), (1024, True)])
def test_a_short_gated_matmul_takes_a_weight_that_is_not_aligned(rows, grad):
    settings = reference.Settings(activation="silu", gated=True)
    x, down, gate = half(rows, 128), half(128, 128, seed=1), half(128, 128, seed=2)
    up = torch.cat([gate[0, :3], half(128, 128, seed=3).flatten()])[3:].view(128, 128)
    inputs = Inputs(x, (Projection(gate), Projection(up)), Projection(down))
    assert_branch_matches(settings, inputs, grad)


@pytest.mark.parametrize("order", [1, -1])
def test_a_long_gated_matmul_reads_gate_and_up_wherever_they_lie(order):
    rows, n, k = (8100, 3064, 1032) if DEVICE == "cuda" else (630, 120, 72)
    settings = reference.Settings(activation="silu", gated=True)
    gate, up = [half(n, k, seed=seed) for seed in (1, 2)][::order]
    if not tuning.fills_the_card(rows, n, k, gate.get_device()):
        assert DEVICE == "cuda", "the interpreter has to take the kernel"
        pytest.skip("this card leaves it to cuBLAS")
    first = Projection(gate, half(n, seed=4)), Projection(up, half(n, seed=5))
    inputs = Inputs(half(rows, k), first, Projection(half(64, n, seed=3)))
    assert_branch_matches(settings, inputs, grad=False)
