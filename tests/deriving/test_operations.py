"""Each entry of the table against PyTorch, and the code that has to be refused."""

import ast
import re

import pytest
import torch
from accuracy import DEVICE, DTYPES
from derived_code import assert_op_is_right, assert_same, op_from

from kernelgen.deriving.trace.values import OPERATIONS
from kernelgen.plan.probing import NoMatch

# `x` and `y` are random, `p` is positive, `w` is one row, and `keep` is boolean.
EXPRESSIONS = [
    "torch.add(x, y), torch.sub(x, w), torch.mul(x, y), torch.div(x, p), x.neg(), x.square()",
    "p.reciprocal(), p.sqrt(), p.rsqrt(), x.abs(), x.detach() * y, x.floor() * y, x.ceil() * y",
    "x.exp(), x.expm1(), p.log(), p.log1p(), p.log2(), p.log10(), x.sin(), x.cos()",
    "x.tanh(), x.asinh(), x.sigmoid(), x.erf(), x.sinh(), x.cosh(), x.sign() * y",
    "x.lt(y) * x, x.le(y) * x, x.gt(w) * x, x.ge(0) * x, x.floor().eq(0) * x, x.ceil().ne(0) * x",
    "torch.logical_and(keep, x > 0) * x, (x < 0).logical_or(keep) * x, keep.logical_not() * x",
    "x.where(keep, y), torch.minimum(x, y), x.maximum(w), torch.min(x, y), x.max(x.relu())",
    "x.pow(3), p.pow(-2), p.pow(0.5), p.pow(-0.5), x.floor().bool() * y, x.masked_fill(keep, 2)",
    "x.clamp(-0.5, 0.5), x.clamp_min(w), x.clamp_max(0), torch.addcmul(x, y, p, value=2)",
    "x.lerp(y, w), F.relu(x), F.leaky_relu(x, 0.1), F.hardtanh(x), F.relu6(4 * x), F.elu(x, 2.0)",
    "F.hardsigmoid(3 * x), F.hardswish(3 * x), F.silu(x), F.gelu(x), F.gelu(x, approximate='tanh')",
    "F.softplus(x), F.softplus(x, 2, 1), F.mish(x), F.logsigmoid(x), F.softsign(x)",
    "F.prelu(x.transpose(1, 2), w), torch.zeros_like(x) + y, torch.ones_like(x).sum(-1, True) * x",
    "x.sum(-1), x.mean(-1, keepdim=True), x.amax(-1), x.amin(-1), x.floor().amax(-1) * x.sum(-1)",
    "x.var(-1), x.std(-1, correction=0), torch.linalg.vector_norm(x, 1, -1), x.norm(dim=-1)",
    "F.normalize(x, dim=-1), x.softmax(-1), x.log_softmax(-1), x.relu().amin(-1, True) * y",
    "F.layer_norm(x, (x.shape[-1],), w, w), F.rms_norm(x, (x.shape[-1],), w, 1e-5)",
    "x.clone().contiguous() * y.unsqueeze(0).squeeze(0), x.permute(2, 0, 1).exp()",
    "w.expand_as(x).sum(-1), (x.flatten(0, 1) * w).view_as(x), x.reshape(-1, x.shape[-1]).exp()",
    "p.pow(1.5), p ** x, 2 ** x, (-p - 1).pow(-17) + x.pow(0), x.exp2(), x.relu().pow(2.5)",
    "x.tanh().tan(), (x.tanh() / 2).atanh(), (x.mul(2).floor() / 2).round() * y, x.isnan() * y + x",
    "F.celu(x, 2.0), F.selu(x), F.softshrink(x), F.hardshrink(x), F.tanhshrink(x)",
    "x.floor().max(-1).values, x.relu().min(-1, True)[0], x.logsumexp(-1), F.softmin(x, -1)",
    "torch.full_like(x, 2) * y, (x - y).mul_(2).add_(p), w.to(x.device) * x.isfinite()",
    "x.unflatten(-1, (-1, 4)).softmax(-1).flatten(-2) * w",
    "F.cosine_similarity(x, w, -1), F.pairwise_distance(x, y), F.threshold(x, 0.5, 3.0)",
    "x.mean() * y, x.floor().max(), x.min(), x.var(False), torch.linalg.norm(x), x.norm(2)",
    "F.mse_loss(x, y), F.l1_loss(x, y, reduction='sum'), F.huber_loss(x, y, delta=0.5)",
    "F.smooth_l1_loss(x, y, beta=2.0), F.kl_div(x, p, reduction='batchmean'), F.kl_div(x, p)",
    "F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=w.detach().abs())",
    "F.group_norm(x.movedim(-1, 1), 4, w, w), torch.min(x, torch.tensor(0.5).sqrt())",
    "F.instance_norm(x.mT, weight=w), F.adaptive_avg_pool1d(x.mT, 1).logsumexp(-1)",
    "F.batch_norm(x.mT, None, None, w, w, True), F.batch_norm(y.mT, w.detach(), w.detach().abs())",
]
CASTS = "x.float().to(y.dtype) * w, x.half().type_as(y) + p, x.bfloat16() * 1.5"


def op_for(expressions):
    return op_from(
        f"""
        def op(x, y, p, w, keep):
            return {expressions}, x * y * p * w * keep  # which says that their shapes agree
        def doubled(z):
            z *= 2
            return z
        def example(rows=3, width=12):
            x, y, p = torch.randn(3, 2, rows, width)
            w = nn.Parameter(torch.randn(width))
            return dict(x=x, y=y, p=p.abs() + 0.1, w=w, keep=x * y > 0)
        """
    )


def test_every_entry_has_a_case():
    named = set(re.findall(r"\w+", " ".join([*EXPRESSIONS, CASTS])))
    named |= {name for name in OPERATIONS if "pool" in name}  # in test_random_axes.py
    tested = {OPERATIONS[name] for name in named & OPERATIONS.keys()}
    assert not [n for n, entry in OPERATIONS.items() if entry not in tested and n[0] != "_"]


@pytest.mark.thorough
@pytest.mark.parametrize("expressions", EXPRESSIONS)
def test_values_and_gradients(expressions):
    module = op_for(expressions)
    assert_op_is_right(module, module.reference.example(5, 20))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rms_norm_has_pytorchs_default_epsilon(dtype):
    module = op_for("F.rms_norm(x, x.shape[-1:])")
    example = {name: value.to(DEVICE) for name, value in module.reference.example().items()}
    example["x"] = (example["x"] * 3e-4).to(dtype)
    torch.testing.assert_close(module.op(*example.values())[0], module.plain(*example.values())[0])


def test_a_cast_rounds_where_the_reference_does():
    module = op_for("(x * y).half().float() - x * y + p.type_as(x) * 0")
    example = [tensor.to(DEVICE) for tensor in module.reference.example().values()]
    found, wanted = module.op(*example)[0], module.plain(*example)[0]
    assert wanted.abs().max() > 1e-4
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("expressions", EXPRESSIONS[-8:])
def test_autocast_gives_the_stock_dtypes(expressions):
    for step in ast.parse(expressions).body[0].value.elts:
        module = op_for(ast.unparse(step))
        example = [t.cuda() for t in module.reference.example().values()]
        example = [t.bfloat16() if t.is_floating_point() else t for t in example]
        with torch.autocast("cuda", torch.bfloat16):
            assert module.op(*example)[0].dtype == module.plain(*example)[0].dtype, ast.unparse(
                step
            )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_casts_give_the_stock_dtypes(dtype):
    module = op_for(CASTS.replace("x.half()", "x.float()"))
    assert_same(module.op, module.plain, *module.reference.example().values(), dtype=dtype)


@pytest.mark.thorough
@pytest.mark.parametrize("expressions", EXPRESSIONS[3:4] + EXPRESSIONS[9:12])
def test_large_values_give_what_pytorch_gives(expressions):
    module = op_for(expressions)
    example = {name: value.to(DEVICE) for name, value in module.reference.example().items()}
    example["x"][0, 0] = torch.tensor([0, 1e-20, 1e-4, 30, 1e4, 1e12]).repeat(2).to(DEVICE)
    example["x"][0, 0, 6:] *= -1
    found, wanted = module.op(*example.values()), module.plain(*example.values())
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("largest", [1, 8000, 1e12])
def test_sine_and_cosine_hold_at_every_size_of_angle(largest):
    module = op_for("x.sin(), x.cos()")
    example = {name: v.to(DEVICE) for name, v in module.reference.example(40, 64).items()}
    example["x"] = (largest * torch.linspace(-1, 1, 5120)).view(2, 40, 64).to(DEVICE)
    found, x = module.op(*example.values()), example["x"].double()
    wanted = x.sin().float(), x.cos().float()
    torch.testing.assert_close(found[:2], wanted, atol=2.5e-7, rtol=0)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("x @ y.transpose(-1, -2)", "matmul"),
        ("F.dropout(x, 0.1) * y", "random"),
        ("x.cumsum(-1)", "`cumsum` is a scan"),
        ("x.argmax(-1) * 2.0", "indices"),
        ("F.softmax(x) * y", "choose a dimension"),
        ("F.max_pool1d(x, 3, 2)", "overlap"),
        ("F.avg_pool1d(x, 2, ceil_mode=True)", "padded"),
        ("F.adaptive_avg_pool1d(x, 5)", "several sizes"),
        ("F.max_pool1d(x.softmax(1), 2)", "result of a reduction"),
        ("F.max_pool1d(F.max_pool1d(x, 2), 2)", "reshaped or pooled"),
        ("F.max_pool1d(x, 2)", "for something else"),
        ("F.batch_norm(x.transpose(1, 2), w, w.abs(), training=True)", "running statistics"),
        ("x[..., :2] * 2", "part of a tensor"),
        ("x.chunk(2, -1)[0] * 2", "parts of a tensor"),
        ("x * x.max(-1, True).indices", "arithmetic on"),
        ("x.to('cpu') * y", "moves a tensor"),
        ("x.mul_(2) * y", "overwrites"),
        ("x.sum(-1, True) * x.sum(-2, True)", "several different dimensions"),
        ("x * w if x.sum(-1).amax(-1).amax(-1) > 0 else x + w", "branches on a tensor"),
        ("x.sum(-1)[..., None] * x.sum(-1)[..., None, :]", "outer product"),
        ("(keep + (x > 0)) * y", "booleans alone"),
        ("torch.linalg.norm(x, 2, (-2, -1))", "norm of a matrix"),
        ("x.double() * y", "`double` isn't among"),
        ("x > y", "isn't a floating-point"),
        ("F.relu(x, inplace=True) * y", "overwrites"),
        ("F.relu(x.float().view(-1), inplace=True)", "overwrites"),
        ("doubled(x * y) + x * y", "has overwritten"),
        ("x.transpose(1, 2).reshape(x.shape) * y", "unrelated"),
    ],
)
def test_what_a_kernel_would_get_wrong_is_refused(body, reason):
    with pytest.raises(NoMatch, match=reason):
        op_for(body)
