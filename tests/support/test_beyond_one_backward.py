"""Where PyTorch asks for more than a kernel gives, each op equals its reference."""

import pytest
import torch
from accuracy import random
from torch import nn
from torch.autograd import forward_ad, functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from kernelgen.templates.package import attention, layer_norm, mlp, norm_mlp, rms_norm, starter
from kernelgen.templates.package._support import runtime
from kernelgen.templates.package._support.autograd import backward_or_reference

pytestmark = pytest.mark.filterwarnings("ignore")

ROW, MATRIX = random(8, seed=1), random(8, 8, seed=2)
COS, SIN, HEADS = random(1, 1, 2, seed=3), random(1, 1, 2, seed=4), [2, 1, 1]
LINEAR = nn.Linear(8, 8, bias=False)
LINEAR.weight = nn.Parameter(MATRIX, requires_grad=False)


def joined(parts):
    return torch.cat([part.flatten() for part in parts])


# Each is (the op, its reference) on one token. Some take a weight that depends on the input.
OPS = {
    "rms_norm": [
        lambda x, op=op: op.rms_norm(x, x.flatten() * ROW, 1e-6)
        for op in (rms_norm, rms_norm.reference)
    ],
    "layer_norm": [
        lambda x, op=op: op.layer_norm(x, ROW, x.flatten(), 1e-6)
        for op in (layer_norm, layer_norm.reference)
    ],
    "starter": [lambda x, op=op: op.starter(x) for op in (starter, starter.reference)],
    "activate": [lambda x, op=op: op.activate(x, "gelu", up=x) for op in (mlp, mlp.reference)],
    "norm_project": [
        lambda x: norm_mlp.norm_project(x, ROW, 1e-6, LINEAR, "silu", gated=True),
        lambda x: mlp.reference.project(
            rms_norm.reference.rms_norm(x, ROW, 1e-6), MATRIX, None, "silu", True
        ),
    ],
    "heads": [
        lambda x: joined(attention.split_heads(x, COS, SIN, HEADS)),
        lambda x: joined(attention.reference.split_heads(x, COS, SIN, None, None, HEADS)),
    ],
    "normed heads": [
        lambda x: joined(attention.split_heads(x, COS, SIN, HEADS, ROW[:2], ROW[:2], 1e-6)),
        lambda x: joined(
            attention.reference.split_heads(x, COS, SIN, ROW[:2], ROW[:2], HEADS, 1e-6)
        ),
    ],
}


def loss_of(op):
    return lambda x: op(x).sin().sum()


def in_forward_mode(op, x, v):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(op(forward_ad.make_dual(x, v))).tangent


def vmap_over_backward(op, x, v):
    y = op(x.requires_grad_())
    return torch.vmap(lambda dy: torch.autograd.grad(y, x, dy)[0])(torch.stack([y, -y]).detach())


def exported(op, x, v, **options):
    module = type("Op", (nn.Module,), {"forward": lambda self, x: op(x)})()
    module.linear = LINEAR
    program = torch.export.export(module, (x,), **options).module()
    return functional.vjp(loss_of(program), v)[1]


USES = {
    "hvp": lambda op, x, v: functional.hvp(loss_of(op), x, v)[1],
    "hvp under checkpointing": lambda op, x, v: functional.vhp(
        loss_of(lambda x: checkpoint(op, x, use_reentrant=False)), x, v
    )[1],
    "batched gradients": lambda op, x, v: functional.jacobian(op, x, vectorize=True),
    "vmap over backward": vmap_over_backward,
    "forward mode": in_forward_mode,
    "vmap": lambda op, x, v: torch.vmap(op)(torch.stack([x, v])),
    "func.hessian": lambda op, x, v: torch.func.hessian(loss_of(op))(x),
    "jit.trace": lambda op, x, v: torch.jit.trace(lambda x: op(x), x, check_trace=False)(v),
    "make_fx": lambda op, x, v: make_fx(lambda x: op(x))(x)(v),
}
SLOWER_USES = {
    "export": exported,
    "strict export": lambda op, x, v: exported(op, x, v, strict=True),
    "compiled vmap": lambda op, x, v: torch.compile(
        torch.vmap(op), fullgraph=True, backend="aot_eager"
    )(torch.stack([x, v])),
}


@pytest.mark.parametrize(
    ("name", "use"),
    [
        *((name, use) for name in OPS for use in USES),
        *(pytest.param("norm_project", use, marks=pytest.mark.thorough) for use in SLOWER_USES),
    ],
)
def test_the_op_equals_its_reference(name, use):
    found, wanted = (
        (USES | SLOWER_USES)[use](op, random(1, 1, 8), random(1, 1, 8, seed=5)) for op in OPS[name]
    )
    assert wanted.abs().max() > 0.01
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_only_a_second_derivative_leaves_the_kernel_and_it_warns(monkeypatch):
    monkeypatch.setattr(runtime, "_warned", set())
    op, x = OPS["rms_norm"][0], random(1, 1, 8)
    functional.vjp(loss_of(op), x)
    assert not runtime._warned
    with pytest.warns(UserWarning, match="no second or batched derivative"):
        functional.hvp(loss_of(op), x, x)


def test_a_function_that_saves_its_output_is_an_error_and_not_a_wrong_value():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.exp())
            return y

        @staticmethod
        @backward_or_reference(torch.exp)
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0]

    with pytest.raises(RuntimeError, match="saves an output"):
        functional.hessian(Exp.apply, torch.ones(()))
