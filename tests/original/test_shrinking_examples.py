import math
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from own_code import VARIED, write
from torch import nn

from kernelgen.core.origin import Origin
from kernelgen.model.original import load_original
from kernelgen.model.original.example import CPU, Example, called
from kernelgen.model.original.shrinking import Shrinker


def small(target, init, inputs):
    example = Example(target, lambda: init, inputs)
    return called(example.build(Shrinker(example).small, CPU))


class Grouped(nn.Module):
    def __init__(self, inputs, outputs, window, groups):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(inputs, outputs, window), nn.GroupNorm(groups, outputs)

    def forward(self, x):
        return nn.functional.max_pool2d(self.norm(self.conv(x)), 2)


@settings(max_examples=20)
@given(
    rows=st.sampled_from([1, 2, 64, 4096]),
    inputs=st.sampled_from([1, 3, 64, 32768]),
    groups=st.sampled_from([1, 4, 16, 64]),
    in_group=st.sampled_from([1, 2, 512]),
    window=st.sampled_from([1, 3, 7]),
    side=st.sampled_from([64, 65, 4096]),
)
def test_ties_and_ones_survive(rows, inputs, groups, in_group, window, side):
    init = [inputs, groups * in_group, window, groups]
    call = small(Grouped, init, lambda: [torch.rand(rows, inputs, side, 2 * side)])
    norm, (x,) = call.module.norm, call.args
    assert call.module.conv.kernel_size == (window, window)
    assert (norm.num_channels > norm.num_groups) == (in_group > 1)
    assert [size == 1 for size in x.shape] == [rows == 1, inputs == 1, False, False]
    assert min(call.output.shape[2:]) > 1
    assert max(x.numel(), call.output.numel()) <= 2**18


def test_values_keep_their_kind():
    def inputs():
        size = 32768
        shares = torch.rand(size, size, device="cuda").softmax(-1)
        labels, signs = torch.randint(0, size, (size,)), torch.randint(0, 2, (size, 1)) * 2.0 - 1
        return [shares, labels, signs, torch.ones(size, size).tril().bool().cuda()]

    def loss(shares, labels, signs, mask):
        return shares.gather(1, labels[:, None]) * signs * mask

    shares, labels, signs, mask = small(loss, [], inputs).args
    assert 1 < len(shares) < 200
    assert torch.allclose(shares.sum(-1), torch.ones(len(shares)))
    assert 0 < labels.max() < len(shares) and labels.max() < shares.shape[1]
    assert signs.unique().tolist() == [-1, 1]
    assert mask.equal(torch.ones_like(mask).tril())


@pytest.mark.parametrize("name", ["heads", "indices", "a flattened image"])
def test_sizes_that_are_computed_from_others_follow_them(name, tmp_path):
    original = load_original(Origin.parse(write(tmp_path, VARIED[name])), Path())
    call = original.small
    assert original.full.args[0].is_meta and original.shrinker.full.largest > 2**24
    assert max(math.prod(t.shape) for t in (*call.args, *call.module.parameters())) <= 2**17


def test_a_norms_weights_are_no_longer_ones_and_zeros():
    norm = small(nn.BatchNorm1d, [16], lambda: [torch.rand(4, 16)]).module
    for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        assert tensor.unique().numel() == 16
    assert norm.running_var.min() > 0


def test_a_product_stays_one_though_the_code_would_run_without():
    class ByHead(nn.Module):
        def __init__(self, heads, width):
            super().__init__()
            self.shape, self.norm = (heads, width), nn.LayerNorm(width)

        def forward(self, x):
            return self.norm(x.view(len(x), -1, *self.shape))

    example = Example(ByHead, lambda: [32, 128], lambda: [torch.rand(8, 2048, 4096)])
    shrinker = Shrinker(example)
    call = example.build(shrinker.small, CPU)
    assert call.args[0].shape[-1] == math.prod(call.module.shape) < 1024
    assert shrinker.true(2**20)["size 32 with 128 with 4096"] is not None


def test_the_code_takes_the_branch_that_it_takes_at_its_own_sizes():
    def total(x):
        return x.square().sum(-1) if x.shape[-1] > 500 else x.sum(-1)

    assert 500 < small(total, [], lambda: [torch.rand(2048, 4096)]).args[0].shape[-1] < 4096
