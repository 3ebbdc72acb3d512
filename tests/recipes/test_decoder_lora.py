"""A branch whose layers have LoRAs, or whose input is wider than its weights, against PyTorch."""

import accuracy
import pytest
import torch
from accuracy import DTYPES, HALF, random

from kernelgen.templates.package._support.projection import Lora, Projection
from kernelgen.templates.package.decoder import branch, reference
from kernelgen.templates.package.decoder.reference import Inputs, Settings
from kernelgen.templates.package.decoder.rms_norms import RmsNorm

NORM, GEMMA_NORM = RmsNorm(1e-6, cast_first=True), RmsNorm(1e-6, offset=1.0)
# The settings, the width of x, and for each layer its outputs and its rank. `down` comes last.
CASES = {
    "qkv": (Settings(GEMMA_NORM), 128, [(128, 8), (64, 0), (64, 3)]),
    "wide ranks": (Settings(NORM), 72, [(40, 16), (24, 80), (24, 32)]),
    "output": (Settings(gain=2.0), 128, [(128, 16)]),
    "gated": (Settings(NORM, "silu", True, gain=0.3), 128, [(128, 16), (128, 4), (128, 16)]),
    "merged": (Settings(NORM, "gelu", True, GEMMA_NORM), 128, [(256, 16), (128, 0)]),
    "plain": (Settings(None, "gelu"), 40, [(56, 0), (40, 5)]),
}


def case(name, rows, dtype, adapter=torch.float32, dropout=False, bias=False):
    settings, width, sizes = CASES[name]

    def layer(seed, inputs, outputs, rank):
        def weight(*shape, dtype):
            return random(*shape, dtype=dtype, seed=seed) / max(shape[-1], 1) ** 0.5

        keep = random(rows, inputs, seed=seed) > -1 if dropout else None
        a, b = weight(rank, inputs, dtype=adapter), weight(outputs, rank, dtype=adapter)
        own = weight(outputs, inputs, dtype=dtype), weight(outputs, dtype=dtype) if bias else None
        return Projection(*own, Lora(a, b, keep, 0.5 + seed / 4) if rank else None)

    down = None
    if settings.activation:
        *sizes, last = sizes
        down = layer(3, sum(outputs for outputs, _ in sizes) // (1 + settings.gated), *last)
    first = tuple(layer(seed, width, *size) for seed, size in enumerate(sizes))
    x, scale, post_scale = (
        random(*shape, dtype=dtype) for shape in [(rows, width), *[[width]] * 2]
    )
    residual = random(rows, width, dtype=dtype, seed=5) if down or name == "output" else None
    norms = scale if settings.norm else None, post_scale if settings.post_norm else None
    return settings, Inputs(x, first, down, residual, *norms)


def assert_matches(settings, inputs, grad, frozen=lambda tensor: False):
    """Twice, since the second call is replayed. Masks and `frozen` tensors get no gradient."""
    flat = inputs.flat()
    free = [t is not None and t.is_floating_point() and not frozen(t) for t in flat]

    def calling(function):
        def call(*tensors):
            given, is_exact = iter(tensors), tensors[0].dtype == torch.float64
            fixed = [t.double() if is_exact and t is not None else t for t in flat]
            every = [next(given) if is_free else t for t, is_free in zip(fixed, free, strict=True)]
            own = settings._replace(autocast=None) if is_exact else settings
            return function(own, Inputs.from_flat(every, inputs.forms()))

        return call

    leaves = [t for t, is_free in zip(flat, free, strict=True) if is_free]
    for _ in range(2):
        accuracy.assert_matches(
            *map(calling, (branch.compute, reference.branch)), *leaves, grad=grad
        )


@pytest.mark.parametrize(("rows", "grad"), [(1, False), (11, False), (70, True)])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_16_bits(name, rows, grad):
    assert_matches(*case(name, rows, HALF, dropout=rows != 11, bias=rows == 11), grad)


@pytest.mark.thorough
@pytest.mark.parametrize(("rows", "grad"), [(1, False), (1, True), (40, False), (150, True)])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_an_adapter_in_the_models_dtype(name, dtype, rows, grad):
    assert_matches(*case(name, rows, dtype, dtype, dropout=rows == 40), grad)


@pytest.mark.parametrize("name", ["qkv", "gated"])
def test_only_the_adapters_train(name):
    assert_matches(*case(name, 70, HALF), True, frozen=lambda tensor: tensor.dtype == HALF)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_young_adapters_gradients_keep_float32s_range_and_more_than_16_bits(dtype):
    settings, inputs = case("output", 70, dtype)
    a, b, *_ = inputs.first[0].lora
    lora = Lora(a.requires_grad_(), (b * 1e-7).requires_grad_())
    inputs = inputs._replace(first=(inputs.first[0]._replace(lora=lora),))
    dy = random(70, 128, dtype=dtype) / 64
    found, expected = (
        torch.autograd.grad(function(settings, inputs), lora[:2], dy)
        for function in (branch.compute, reference.branch)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == torch.float32
        assert (ours - theirs).norm() < 2**-14 * theirs.norm()


@pytest.mark.parametrize("rows", [1, 11, 300])
def test_a_float32_adapter_may_pass_float16s_range_between_a_and_b(rows):
    settings, inputs = case("output", rows, torch.float16)
    (layer,) = inputs.first
    lora = Lora(layer.lora.a * 1000, layer.lora.b / 1e5, None, 100.0)
    assert_matches(settings, inputs._replace(first=(layer._replace(lora=lora),)), False)


@pytest.mark.parametrize(("rows", "grad"), [(1, False), (11, False), (70, True)])
@pytest.mark.parametrize("name", ["qkv", "gated"])
def test_a_float32_input_and_residual_around_16_bit_matmuls(name, rows, grad):
    settings, inputs = case(name, rows, HALF)
    wide = {
        n: t.float() for n in ("x", "residual", "scale") if (t := getattr(inputs, n)) is not None
    }
    assert_matches(settings._replace(autocast=HALF), inputs._replace(**wide), grad)


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
def test_a_second_derivative_has_the_lora_and_its_dropout():
    settings, inputs = case("gated", 5, torch.float32, dropout=True)
    x, a = inputs.x.requires_grad_(), inputs.down.lora.a.requires_grad_()

    def second(function):
        (dx,) = torch.autograd.grad(function(settings, inputs).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), a)

    torch.testing.assert_close(
        second(branch.compute), second(reference.branch), rtol=1e-3, atol=1e-3
    )
