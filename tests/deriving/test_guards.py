"""A layer that is derived from one call stays right on calls and instances that differ from it."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from accuracy import DEVICE
from derived_code import Layer, assert_same, op_from
from torch import nn


def rows(*shape):
    return torch.randn(shape or (2, 3, 8), generator=torch.Generator().manual_seed(0))


class Scaled(nn.Module):
    def __init__(self, power=2, centre=False, act=F.gelu, eps=0.1):
        super().__init__()
        self.weight = nn.Parameter(rows(8))
        self.power, self.centre, self.act, self.eps = power, centre, act, eps

    def forward(self, x, residual=None):
        if residual is not None:
            x = x + residual
        if self.centre:
            x = x - x.mean(-1, keepdim=True)
        return self.act(x) * self.weight / (x.abs().pow(self.power) + self.eps)


@pytest.fixture(scope="module")
def scaled():
    return Layer(Scaled(), rows(), rows())


@pytest.mark.parametrize(
    ("settings", "args", "falls_back"),
    [
        ({"eps": 3.0}, [rows(), rows()], False),
        ({}, [rows(5, 8)], False),
        ({}, [rows(2, 2, 8, 3).transpose(2, 3)], False),
        ({}, [rows(), rows(1, 3, 8)], True),
        ({}, [rows(2, 3, 1)], True),
        ({"power": 3}, [rows()], True),
        ({"centre": True}, [rows()], True),
        ({"act": F.silu}, [rows()], True),
        ({"act": functools.partial(F.gelu, approximate="tanh")}, [rows()], True),
    ],
)
def test_other_settings_and_shapes(scaled, settings, args, falls_back):
    stock = Scaled(**settings)
    assert_same(scaled.on(stock), stock, *args, falls_back=falls_back)


def test_no_rows_and_a_second_derivative(scaled):
    stock = Scaled()
    assert scaled.on(stock).to(DEVICE)(rows(0, 8).to(DEVICE)).shape == (0, 8)

    def curvature(module):
        x = rows().to(DEVICE).requires_grad_()
        (slope,) = torch.autograd.grad(module.to(DEVICE)(x).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)

    torch.testing.assert_close(curvature(scaled.on(stock)), curvature(stock))


class Flattening(nn.Module):
    def forward(self, x):
        return x.view(-1, 8).exp() * 2


def test_a_reshape_that_did_nothing_in_the_example_still_happens():
    stock = Flattening()
    assert_same(Layer(stock, rows(3, 8)).on(stock), stock, rows(), falls_back=None)


class Block(nn.Module):
    def __init__(self, shape=(8,), normed=True):
        super().__init__()
        self.dense, self.dropout, self.normed = nn.Linear(8, 8), nn.Dropout(0.5), normed
        if normed:
            self.norm = nn.LayerNorm(shape, elementwise_affine=False)

    def forward(self, x):
        y = self.dropout(self.dense(x).tanh() * x) + x
        if self.normed:
            y = self.norm(y)
        return y


@pytest.fixture(scope="module")
def block():
    return Layer(Block().eval(), rows())


def test_what_stays_in_pytorch_is_named_and_dropout_still_drops(block):
    assert len(block.ops) == 2
    dense, dropout = block.code.stayed
    assert "self.dense" in dense and "matmul" in dense and "self.dropout" in dropout
    stock = Block().train()
    assert_same(block.on(stock), stock, rows())


@pytest.mark.parametrize("settings", [{"shape": (3, 8)}, {"normed": False}])
def test_another_child_or_none(block, settings):
    stock = Block(**settings).eval()
    assert_same(block.on(stock), stock, rows(), falls_back=True)


def test_a_childs_hook_is_not_skipped(block):
    stock = Block().eval()
    stock.norm.register_forward_hook(lambda module, args, output: output * 2)
    assert_same(block.on(stock), stock, rows(), falls_back=True)


class TwoNorms(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k = nn.Linear(8, 16), nn.Linear(8, 8)
        self.q_norm, self.k_norm = nn.LayerNorm(4, 0.1), nn.LayerNorm(4, 0.5)

    def forward(self, x):
        shape = (*x.shape[:-1], -1, 4)
        q = self.q_norm(self.q(x).view(shape).tanh())
        k = self.k_norm(self.k(x).view(shape).tanh())
        return q @ k.transpose(-1, -2)


def test_like_stretches_share_an_op_and_a_view_is_not_reported():
    stock = TwoNorms()
    layer = Layer(stock, rows())
    assert len(layer.ops) == 1 and layer.code.launches_saved == 2
    assert "view" not in " ".join(layer.code.stayed)
    assert_same(layer.on(stock), stock, rows())


class Branching(nn.Module):
    def __init__(self, mode="gated"):
        super().__init__()
        self.gate, self.up, self.mode = nn.Linear(8, 8), nn.Linear(8, 8), mode

    def forward(self, x):
        scale = x.cumsum(-1)
        if self.mode == "plain":
            x = self.up(x).relu()
        elif self.mode == "gated":
            scale = self.gate(x).sigmoid() * 2
            x = scale * self.up(x)
        return x.cumsum(-1) @ scale.transpose(-1, -2)


@pytest.mark.parametrize("mode", ["gated", "plain", "none"])
def test_a_stretch_inside_a_branch(mode):
    layer, stock = Layer(Branching(), rows()), Branching(mode)
    assert layer.code.launches_saved == 2
    assert_same(layer.on(stock), stock, rows())


class Halves(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, dim=-1)
        return F.silu(gate) * up


@pytest.mark.parametrize(
    "x",
    [
        rows(3, 5, 12),
        rows(4, 1, 40)[..., 3:15],
        rows(3, 5, 12)[:, :2],
        rows(5, 3, 12).transpose(0, 1),
        rows(1, 1, 12).expand(2, 3, 12),
        rows(2, 12, 3).transpose(1, 2),
    ],
)
def test_slices_are_read_in_place_and_other_strides_are_still_right(x):
    layer = Layer(Halves(), rows())
    assert layer.code.launches_saved == 1
    assert any(
        "gate_offset = row * gate_stride + col" in text for text in layer.code.files.values()
    )
    stock = Halves()
    assert_same(layer.on(stock), stock, x)
    (op,) = (getattr(module, name) for name, module in layer.ops.items())
    x = x.to(DEVICE)
    torch.testing.assert_close(op(x, x), F.silu(x) * x)


class InPlace(nn.Module):
    def forward(self, x):
        y = x * 2 + 1
        z = F.relu(y, inplace=True)
        z = z * x
        z += y
        z.mul_(0.5)
        return z.sin() + 1


def test_a_tensor_that_is_overwritten_under_another_name():
    stock = InPlace()
    assert_same(Layer(stock, rows()).on(stock), stock, rows())


class SumsInPlace(nn.Module):
    """The tracer stops at `cumsum`, before it sees the copy."""

    def forward(self, x):
        return x.view(x.shape).copy_(x.cumsum(-1))


class OverwritesItsInput(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, x):
        a = torch.tanh(x) * 2 + 1
        b = self.act(x)
        return a * b + a


@torch.no_grad()
@pytest.mark.parametrize("act", [nn.ReLU(inplace=True), SumsInPlace(), nn.Dropout(0.5, True)])
def test_a_child_that_works_in_place_keeps_its_turn(act):
    stock = OverwritesItsInput(act).eval()
    ours = Layer(stock, rows()).on(stock)

    def trained(module):
        torch.manual_seed(0)
        return module.train()(rows().to(DEVICE))

    torch.testing.assert_close(trained(ours), trained(stock))


class NamedLikePointers(nn.Module):
    def forward(self, x, gate_ptr):
        x_ptr = torch.tanh(x)
        return x_ptr * x_ptr * gate_ptr + x_ptr


def test_variables_may_be_named_like_a_kernels_pointers():
    stock = NamedLikePointers()
    assert_same(Layer(stock, rows(), rows()).on(stock), stock, rows(), rows() + 1)


@pytest.mark.parametrize(
    ("result", "alone"),
    [
        ("F.softplus(scaled(scaled(x, first), second))", torch.float32),
        # Autocast widens only a scalar then, which doesn't promote `x`.
        ("F.softplus(scaled(scaled(one, first), second)) * x", torch.float16),
    ],
)
def test_autocast_gives_the_stock_dtype_without_optional_tensors(result, alone, monkeypatch):
    module = op_from(f"""
def scaled(x, scale):
    return x if scale is None else x * scale
def op(x, one, first: Optional[Tensor], second: Optional[Tensor]):
    return {result}
def example():
    x, first, second = torch.randn(3, 2, 5)
    return dict(x=x, one=nn.Buffer(torch.ones(())), first=first, second=second)
""")
    # Torch has no CUDA autocast without a GPU.
    monkeypatch.setattr(module, "widened_by_autocast", lambda x: x if x is None else x.float())
    x, one, *scales = (t.to(DEVICE, torch.float16) for t in module.reference.example().values())
    for given in itertools.product(*([scale, None] for scale in scales)):
        expected = alone if all(scale is None for scale in given) else torch.float32
        y = module.op(x, one, *given)
        assert y.dtype == expected
        torch.testing.assert_close(y.half(), module.plain(x, one, *given))
