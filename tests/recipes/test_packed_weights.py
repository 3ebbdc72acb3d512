"""A branch with packed weights, at seeded shapes and steps, against the same weights unpacked."""

from random import Random

import accuracy
import pytest
import torch
from accuracy import DEVICE, HALF, random

from kernelgen.templates.package._support.projection import Lora, Projection
from kernelgen.templates.package.decoder import branch, reference
from kernelgen.templates.package.decoder.reference import Inputs, Settings
from kernelgen.templates.package.decoder.rms_norms import RmsNorm
from kernelgen.templates.package.quantized import fp8, nf4, tuning, w4a16
from kernelgen.templates.package.quantized.format import ALL_ROWS, on_a_grid, packed

TABLE = tuple(torch.linspace(-1, 1, 16).pow(3).tolist())


def random_bytes(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(256, shape, generator=generator).to(DEVICE, torch.uint8)


def nf4_layer(n, k, group, is_nested):
    groups, table = -(n * k // -group), torch.tensor(TABLE, device=DEVICE)
    tensors = [random(groups) / k**0.5, table]
    if is_nested:
        nested = random(groups // 256 + 1) / k**0.5, random(256), random(1) / k**0.5
        tensors = [random_bytes(groups + -groups % 4).view(torch.int32), table, *nested]
    return packed(nf4.format_of(group, TABLE, is_nested), None, random_bytes(n, k // 2), *tensors)


def grid_layer(module, n, k, rows, group):
    format = module.format_of(rows, group or k)
    values = random(n, k).to(torch.float8_e4m3fn) if module is fp8 else random_bytes(n, k // 2)
    scales = random(-(n // -rows), -(k // -format.group)) / (2 * k**0.5)
    return on_a_grid(format, None, values, scales)


FORMATS = [
    lambda n, k: nf4_layer(n, k, 64, True),
    lambda n, k: nf4_layer(n, k, 128, False),
    lambda n, k: grid_layer(w4a16, n, k, 1, 128),
    lambda n, k: grid_layer(w4a16, n, k, 1, 32),
    lambda n, k: grid_layer(fp8, n, k, 128, 128),
    lambda n, k: grid_layer(fp8, n, k, 1, None),
    lambda n, k: grid_layer(fp8, n, k, ALL_ROWS, None),
]


@pytest.mark.parametrize(
    "seed", [*range(7), *(pytest.param(n, marks=pytest.mark.thorough) for n in range(7, 42))]
)
def test_any_shape_and_steps_match_the_unpacked_weights(seed, monkeypatch):
    monkeypatch.setattr(tuning, "SHORT_MATMUL", 0)  # or these small weights would never be unpacked
    monkeypatch.setattr(tuning, "processor_count", lambda _: [1, 132][seed // 6 % 2])  # each tiling
    draw = Random(seed).choice
    rows, width = [1, 3, 16, 40, 130, 620][seed % 6], draw([96, 256, 352, 1280])
    grad, has_bias, dtype = (
        rows > 16 and draw([0, 1]),
        draw([0, 1]),
        draw([HALF] * 3 + [torch.float32]),
    )

    def layer(n, k):
        rank = draw([0, 0, 8])
        lora = Lora(random(rank, k) / k**0.5, random(n, rank) / 4) if rank else None
        bias = random(n, dtype=dtype) if has_bias else None
        return FORMATS[seed % 7](n, k)._replace(bias=bias, lora=lora)

    sizes, activation, gated = draw(
        [
            ([72, 40, 9], None, False),
            ([96, 96], "silu", True),
            ([320], "gelu", True),
            ([64], "relu2", False),
        ]
    )
    first = tuple(layer(n, width) for n in sizes)
    down = activation and layer(width, sum(sizes) // (1 + gated))
    settings = Settings(RmsNorm(1e-6, offset=draw([0.0, 1.0])), activation, gated)
    scale = random(width, dtype=dtype)

    def in_pytorch(x):
        def unpacked(p):
            lora = p.lora and Lora(
                *(t.double() if x.dtype == torch.float64 else t for t in p.lora[:2])
            )
            weight = p.packing.format.reference(p.packing).to(x)
            return Projection(weight, None if p.bias is None else p.bias.to(x), lora)

        inputs = Inputs(x, first, down, x if down else None, scale.to(x))
        return reference.branch(settings, inputs.with_each_layer(unpacked))

    def fused(x):
        return branch.compute(settings, Inputs(x, first, down, x if down else None, scale))

    for _ in range(2):  # the second call is replayed
        accuracy.assert_matches(
            fused, in_pytorch, random(rows, width, dtype=dtype), grad=bool(grad)
        )


def test_every_fp8_value_is_exact():
    values = torch.arange(256, device=DEVICE).to(torch.uint8).view(torch.float8_e4m3fn).view(8, 32)
    ones = torch.ones(8, 1, device=DEVICE)
    found = on_a_grid(fp8.format_of(1, 32), None, values, ones).dense(ones)
    is_number = ~values.float().isnan()
    assert torch.equal(found[is_number], values.float()[is_number])


@pytest.mark.parametrize(("k", "group"), [(48, 48), (64, 16)])
def test_a_scale_for_less_than_a_span_isnt_read(k, group):
    assert grid_layer(w4a16, 8, k, 1, group) is None
