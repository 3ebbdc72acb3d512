"""Random small references, each held to autograd in value and gradient."""

import random

import pytest
from derived_code import assert_op_is_right, op_from

UNARY = [
    *("-{0}", "{0}.abs()", "{0}.tanh()", "torch.sigmoid({0})", "torch.sin({0})", "{0}.cos()"),
    *("F.silu({0})", "F.gelu({0})", "F.gelu({0}, approximate='tanh')", "F.softplus({0})"),
    *("F.relu({0})", "F.elu({0})", "F.leaky_relu({0}, 0.2)", "{0}.erf()", "{0}.pow(2)", "{0} ** 3"),
    *("({0}.square() + 1).rsqrt()", "({0}.abs() + 0.5).log()", "(-{0}.abs()).exp()", "{0}.float()"),
    *("{0}.clamp(-0.5, limit)", "{0} * limit", "1 - {0}", "{0} / (limit + 1)", "{0}.detach()"),
]
BINARY = [
    *("{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} * {1}", "{0} / ({1}.abs() + 1)"),
    *("torch.maximum({0}, {1})", "torch.where(x > 0.25, {0}, {1})", "{0} * (x < 0) + {1}"),
    *("torch.where(keep, {0}, {1})", "torch.lerp({0}, {1}, 0.3)"),
]
ALONG_A_ROW = [
    *("{0}.sum({dim}, keepdim=True)", "{0}.mean({dim}, keepdim=True)", "{0}.softmax({dim})"),
    *("{0}.amax({dim}, keepdim=True)", "{0}.var({dim}, keepdim=True)", "{0}.log_softmax({dim})"),
    "{0} * torch.rsqrt({0}.pow(2).mean({dim}, keepdim=True) + 0.01)",
    *("F.normalize({0}, dim={dim})", "{0}.logsumexp({dim}, keepdim=True)"),
]
SHAPES = ["b, c, w", "b, c, w", "w", "c, 1", "c, w", "b, c, 1", "b, 1, w", "b, 1, 1", "1", "()"]


def random_reference(seed):
    draw = random.Random(seed)
    shapes = {"x": "b, c, w", **{name: draw.choice(SHAPES) for name in "pqr"[: draw.randint(1, 3)]}}
    dim, reduces, optional = draw.choice([-1, -1, -2]), draw.random() < 0.6, draw.random() < 0.3
    values, lines = list(shapes), []
    for step in range(draw.randint(2, 7)):
        a, b = values[-1], draw.choice(values)
        kind = draw.choice([UNARY, BINARY, BINARY, *[ALONG_A_ROW] * reduces])
        if kind is ALONG_A_ROW:
            a = f"({a} + x)"  # so that it has the dimension
        # A name is used again now and then, as in real code.
        name = draw.choice(values[-1:] * bool(step) + [f"v{step}"] * 2)
        lines.append(f"{name} = {draw.choice(kind).format(a, b, dim=dim)}")
        values += [name] * (name not in values)
        if optional and step == 1:
            lines.append(f"if gate is not None: {name} = {name} * F.silu(gate)")
    results = [f"{name} * x" for name in [values[-1], *draw.sample(values, draw.randint(0, 1))]]
    if reduces and draw.random() < 0.3:
        results.append(f"({values[-1]} - x).sum({dim})")
    kinds = {name: draw.choice(["nn.Parameter", "nn.Parameter", "nn.Buffer", ""]) for name in "pqr"}
    example = [f"{n}={kinds.get(n, '')}(torch.randn({shape}))" for n, shape in shapes.items()]
    full = draw.choice(["torch.randn(b, c, w)", "torch.randn(b, c, w + 3)[..., 3:]"])
    example[0] = draw.choice([example[0], f"x={full}"])
    return "\n".join(
        [
            f"def op({', '.join(shapes)}, keep, limit, gate: Optional[Tensor] = None):",
            *(f"    {line}" for line in lines),
            f"    return {', '.join(results)}",
            "def example(b=2, c=3, w=5):",
            f"    return dict({', '.join(example)}, keep=torch.rand(c, w) > 0.5, limit=0.7,"
            f" gate={full})",
        ]
    )


def seeds(numbers, *marks):
    return [pytest.param(seed, marks=marks) for seed in numbers]


@pytest.mark.parametrize(
    "seed",
    [
        *range(12),
        *seeds(range(12, 48), pytest.mark.thorough),
        *seeds(range(48, 600), pytest.mark.slow),
    ],
)
def test_a_random_graph_matches_autograd_at_sizes_that_it_was_not_traced_with(seed):
    source = random_reference(seed)
    print(source)
    module = op_from(source)
    sizes = [(3, 7, 19), (1, 1, 33), (9, 37, 130), (2, 3, 2100)][seed % 4]
    if "-2" in source and sizes[1] == 1:  # a variance of one value is NaN
        sizes = (1, 6, 1)
    example = module.reference.example(*sizes)
    assert_op_is_right(module, example)
    if "if gate" in source:
        assert_op_is_right(module, {**example, "gate": None})
