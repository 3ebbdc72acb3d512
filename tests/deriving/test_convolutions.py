"""Convolutions give their bias and layout to a kernel, and batch norms keep their statistics."""

import copy
import inspect

import pytest
import torch
import torch.nn.functional as F
from accuracy import DEVICE, DTYPES
from derived_code import Layer, assert_same
from torch import nn

import kernelgen
from kernelgen.deriving.layer import derive_layer
from kernelgen.recipes.custom import original


@pytest.fixture(autouse=True)
def in_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


class Block(nn.Module):
    def __init__(self, conv=None, **norm):
        super().__init__()
        self.conv, self.norm = conv or nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, **norm)
        for tensor in (self.norm.weight, self.norm.bias, self.norm.running_var):
            tensor is None or tensor.data.uniform_(0.5, 1.5)

    def forward(self, x):
        return F.silu(self.norm(self.conv(x)))


def images(*shape):
    return torch.randn(shape or (2, 3, 7, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def layer():
    return Layer(Block().to("meta").eval(), torch.empty(512, 3, 2048, 2048, device="meta"))


def test_it_is_derived_from_shapes_alone_and_its_example_is_small(layer):
    assert "convolve_channels_last(self.conv, x)" in layer.source
    for op in layer.ops.values():
        assert op.reference.example()["convolved"].numel() <= 2**17


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(3, 4, 3, stride=2, padding=1, dilation=2),
        nn.Conv2d(3, 4, 3, padding="same", bias=False),
        nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
        nn.ConvTranspose2d(3, 4, 3, stride=2, output_padding=1),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 1)),
    ],
)
def test_any_other_convolution(layer, conv):
    stock = Block(conv).eval()
    for dtype in DTYPES:
        assert_same(layer.on(stock), stock, images(), dtype=dtype)


def test_a_hook_on_the_convolution_sees_its_whole_result(layer):
    stock = Block().eval()
    stock.conv.register_forward_hook(lambda module, args, output: output.square())
    assert_same(layer.on(stock), stock, images())
    assert layer.on(stock).to(DEVICE)(images().to(DEVICE)).is_contiguous()


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
@pytest.mark.parametrize("momentum", [0.3, None])
def test_training_uses_the_batchs_statistics_and_tracks_them(layer, momentum):
    stock = Block(momentum=momentum).to(DEVICE)
    ours = layer.on(stock)
    assert_same(ours, stock, images())
    for module in (ours, stock):
        for x in (images(), images(3, 3, 5, 5) + 1, images(0, 3, 5, 5)):
            module(x.to(DEVICE))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())

    before = copy.deepcopy(ours.state_dict())
    with pytest.warns(match="no kernel"), pytest.raises(ValueError, match="more than 1 value"):
        ours(images(1, 3, 3, 3).to(DEVICE))
    torch.testing.assert_close(ours.state_dict(), before)


@pytest.mark.parametrize("settings", [{"track_running_stats": False}, {"affine": False}])
def test_another_batch_norm_runs_the_stock_code(layer, settings):
    stock = Block(**settings).eval()
    assert_same(layer.on(stock), stock, images(), falls_back=True)


class Overlapping(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def forward(self, x):
        return F.max_pool2d(self.conv(x), 3, 2).tanh() * 2


def test_a_convolution_with_no_kernel_after_it_is_called_as_it_was():
    assert "self.conv(x)" in Layer(Overlapping(), images()).source


@pytest.mark.thorough
def test_an_update_keeps_the_smaller_ops_that_an_owner_has_edited(tmp_path, monkeypatch):
    (tmp_path / "block.py").write_text(
        "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
        f"{inspect.getsource(Block)}\n"
        "def get_init_inputs(): return []\ndef get_inputs(): return [torch.randn(2, 3, 7, 8)]\n"
    )
    with monkeypatch.context() as patches:
        patches.setattr(original, "derive_layer", lambda *args: [*derive_layer(*args)][1:])
        root = kernelgen.new("my-op", from_=f"{tmp_path}/block.py:Block", out=tmp_path / "p").root
    kernel = root / "torch-ext/my_op/my_op/kernel.py"
    kernel.write_text(kernel.read_text().replace("other=0)", "other=0.0)"))
    updated = kernelgen.update(root)
    assert updated.ok and not updated.changed
    assert "self.norm(self.conv(x))" in (root / "torch-ext/my_op/layers.py").read_text()
