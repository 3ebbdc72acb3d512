"""Random reductions, norms and poolings along random axes, in tiles too small to hold a row."""

import random

import pytest
import torch
from accuracy import DEVICE
from derived_code import assert_op_is_right, op_from
from test_random_graphs import seeds

from kernelgen.templates.package._support import split_rows, tiling

STEPS = [
    *("F.gelu({0}) * {1}", "{0} + {1}", "{0}.tanh() - {1}", "{0} * ({1} * scale).sigmoid()"),
    "{0} + {1} * (gate if gate is not None else 0.5)",
]
ALONG = [
    *("{0} * {0}.sum({dims}, True)", "{0} - {0}.mean({dims}, True)", "{0}.mean({dims}, True)"),
    *(
        "{0}.amax({dims}, True)",
        "{0} / {0}.std({dims}, keepdim=True)",
        "{0}.logsumexp({dims}, True)",
    ),
    "{0} * ({0}.square().mean({dims}, True) + 0.1).rsqrt()",
    "{0} * ({0} - {0}.amax({dims}, True)).exp().sum({dims}, True)",
]
ALONG_ONE = ["{0}.softmax({dim})", "{0}.log_softmax({dim})", "{0}.relu().max({dim}, True).values"]
NORMS = [
    *("F.group_norm({0}, groups, weight, weight)", "F.group_norm({0}, groups)"),
    *("F.instance_norm({0}, weight=weight)", "F.batch_norm({0}, None, None, weight, None, True)"),
    "F.adaptive_avg_pool{rank}d({0}, 1)",
]


def random_reference(seed):
    """`x` is [batch, channels, *positions], with its channels first or last in memory."""
    draw = random.Random(seed)
    rank = draw.choice([1, 2, 2, 3])
    positions, ones = ["d", "h", "w"][-rank:], ", 1" * rank
    is_last = draw.random() < 0.4
    shape = ["b", *positions, "c"] if is_last else ["b", "c", *positions]
    shapes = {"weight": "c", "p": draw.choice([f"c{ones}", f"b, 1{ones}", "()", f"b, c{ones}"])}

    def step():
        return "y = " + draw.choice(STEPS).format("y", draw.choice(["p", "p", "0.3"]))

    lines = ["y = x.movedim(-1, 1)" if is_last else "y = x", step()]
    if pools := draw.random() < 0.4:
        window = tuple(draw.choice([2, 2, 3]) for _ in positions)
        lines.append(f"y = F.{draw.choice(['max', 'avg'])}_pool{rank}d(y.relu(), {window})")
    dims = [dim for dim in range(2) if draw.random() < 0.5]
    dims += [dim for dim in range(2, 2 + rank) if (pools or draw.random() < 0.6)]
    dims = [draw.randrange(2)] if not dims or draw.random() < 0.3 else dims
    kind = draw.choice([ALONG, ALONG, NORMS, *[ALONG_ONE] * (len(dims) == 1), *[[]] * pools])
    if kind:
        lines += ["y = " + draw.choice(kind).format("y", dims=dims, dim=dims[0], rank=rank)]
    lines += ["y = y.tanh() + scale" if kind in (ALONG, ALONG_ONE) else step()]
    tensors = ", ".join(f"{n}=nn.Parameter(torch.randn({size}))" for n, size in shapes.items())
    return "\n".join(
        [
            "def op(x, weight, p, scale, groups, gate: Optional[Tensor]):",
            *(f"    {line}" for line in lines),
            "    return y",
            "def example(b=2, c=4, d=6, h=7, w=8):",
            f"    return dict(x=torch.randn({', '.join(shape)}), {tensors},"
            " scale=torch.randn(()), gate=torch.randn(()), groups=2)",
        ]
    )


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(split_rows, "LARGEST_TILE", 16)
    monkeypatch.setattr(tiling, "CROSSED_ROWS", 4)


@pytest.mark.parametrize(
    "seed",
    [
        *range(4),
        *seeds(range(4, 24), pytest.mark.thorough),
        *seeds(range(24, 400), pytest.mark.slow),
    ],
)
def test_it_matches_autograd_at_sizes_that_it_was_not_traced_with(seed, small_tiles):
    source = random_reference(seed)
    print(source)
    module = op_from(source, elements=128)
    sizes = (3, 6, 6, 7, 9) if "d, h" in source.split("dict")[1] else (2, 6, 1, 9, 22)
    example = module.reference.example(*sizes) | {"groups": 3}
    assert_op_is_right(module, example if seed % 3 else example | {"gate": None})


@pytest.mark.thorough
def test_a_row_too_wide_for_one_program():
    module = op_from("""
        def op(x, weight):
            return F.layer_norm(x, x.shape[-1:], weight), (x + weight).log_softmax(-1)
        def example(width=33_000):
            return dict(x=torch.randn(2, width) + 100, weight=nn.Parameter(torch.randn(width)))
    """)
    assert_op_is_right(module)
    assert_op_is_right(module, module.reference.example(7))


def test_infinities_and_nan_in_any_part_of_a_row(small_tiles):
    module = op_from(
        """
        def op(x):
            return x.softmax(-1), x.logsumexp(-1), x.amax(-1), x.var(-1)
        def example():
            return dict(x=torch.randn(6, 40))
        """,
        elements=16,
    )
    x = module.reference.example()["x"].to(DEVICE)
    x[0, :20], x[1], x[2, 30], x[3, 35], x[4, 20:] = (
        -torch.inf,
        -torch.inf,
        torch.inf,
        torch.nan,
        200,
    )
    torch.testing.assert_close(module.op(x), module.plain(x), equal_nan=True)
