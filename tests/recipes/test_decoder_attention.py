"""The layer's attention against Transformers' `sdpa`."""

from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import accuracy
import pytest
import torch
from accuracy import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kernelgen.templates.package._support.launch import is_hopper
from kernelgen.templates.package.decoder import attend, attention, mask_kernel, reference
from kernelgen.templates.package.decoder.attention import attend_many

HALF = accuracy.DTYPES[-1]
many_tokens = pytest.mark.skipif(DEVICE == "cuda" and not is_hopper(0), reason="it is for Hopper")


def random(*shape):
    return torch.randn(shape, device=DEVICE).requires_grad_()


@pytest.mark.parametrize(
    ("length", "mask", "options"),
    [
        (5, None, {}),
        (2100, "flags", {"scaling": 0.3}),  # in several spans, one of which is all masked
        (5, "additive", {}),
        (230, "flags", {}),
        (5, None, {"position_bias": torch.arange(5.0, device=DEVICE).view(1, 1, 1, 5)}),
    ],
)
@torch.no_grad()
def test_one_token_attends_as_in_sdpa(length, mask, options):
    torch.manual_seed(0)
    module = nn.Module()
    module.num_key_value_groups = 3
    q, k, v = random(2, 6, 1, 40), random(2, 2, length + 3, 40)[:, :, 3:], random(2, 2, length, 40)
    if mask == "flags":
        mask = torch.rand(2, 1, 1, length, device=DEVICE) > 0.2
        mask[0, ..., : 3 * length // 4] = False
    elif mask:
        mask = random(2, 1, 1, length)
    expected = sdpa_attention_forward(module, q, k, v, mask, **options)
    got = attend(sdpa_attention_forward, module, q, k, v, mask, **options)
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def heads(queries, keys, size=40, dtype=HALF):
    shapes = (2, 4, queries, size), (2, 2, keys, size), (2, 2, keys, size)
    return [accuracy.random(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


def mask_of(kind, queries, keys):
    query = torch.arange(keys - queries, keys, device=DEVICE).view(1, 1, -1, 1)
    key = torch.arange(keys, device=DEVICE)
    padding = key >= torch.tensor([0, keys // 2], device=DEVICE).view(2, 1, 1, 1)
    return {
        "window": ((key <= query) & (key > query - 30)).expand(2, 1, -1, -1),
        "padded": padding.expand(2, 1, queries, -1),
        "scattered": (accuracy.random(2, 1, keys, queries) > 0).mT | (key == 1),
    }.get(kind)


def watching_the_kernel():
    return patch.object(attention, "attend_many", wraps=attend_many)


def assert_as_in_sdpa(tensors, mask=None, module_is_causal=True, grad=True, **options):
    module = SimpleNamespace(num_key_value_groups=2, is_causal=module_is_causal)

    def through(function, *qkv):
        return function(module, *qkv, mask, **options)[0]

    ours, stock = partial(attend, sdpa_attention_forward), sdpa_attention_forward
    with watching_the_kernel() as kernel:
        accuracy.assert_matches(
            partial(through, ours), partial(through, stock), *tensors, grad=grad
        )
    assert kernel.called


@many_tokens
@pytest.mark.parametrize(("queries", "keys"), [(2, 2), (70, 70), (33, 150)])
@pytest.mark.parametrize("kind", ["causal", "whole", "window", "padded", "scattered"])
def test_many_tokens_attend_as_in_sdpa(kind, queries, keys):
    assert_as_in_sdpa(heads(queries, keys), mask_of(kind, queries, keys), kind != "whole")


@many_tokens
@pytest.mark.parametrize("size", [8, 64, 96, 128, 160, 256])
@pytest.mark.parametrize("kind", ["causal", "window"])
def test_any_size_of_head_attends(kind, size):
    tokens = 333 if DEVICE == "cuda" else 35
    assert_as_in_sdpa(heads(tokens, tokens, size), mask_of(kind, tokens, tokens))


@many_tokens
@pytest.mark.parametrize("is_causal", [False, True])
def test_the_calls_arguments_outrank_the_modules(is_causal):
    options = {"is_causal": is_causal, "scaling": 0.4, "num_items_in_batch": torch.tensor(3)}
    assert_as_in_sdpa(heads(9, 5), None, not is_causal, **options)


@many_tokens
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x, x], 1).transpose(1, 2).contiguous().transpose(1, 2).chunk(2, 1)[1],
        lambda x: torch.cat([x, x], 2).chunk(2, 2)[1],
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:1].expand_as(x),
    ],
    ids=["by token", "among other heads", "end of a cache", "by column", "one batch for all"],
)
def test_heads_may_lie_in_any_order(view):
    accuracy.assert_matches(
        lambda *qkv: attend_many(*map(view, qkv), None, 0.2, True),
        lambda *qkv: reference.attend(*map(view, qkv), None, 0.2, causal=True),
        *heads(9, 9),
    )


@many_tokens
def test_a_query_that_sees_no_key_gives_zeros():
    q, k, v = (x.requires_grad_() for x in heads(70, 70))
    y = attend_many(q, k, v, mask_of("window", 70, 70) & mask_of("padded", 70, 70), 0.2, True)
    dq, dk, dv = torch.autograd.grad(y, (q, k, v), torch.ones_like(y))
    for x in (y.transpose(1, 2), dq, dk, dv):
        assert x.isfinite().all() and not x[1, :, :35].any() and x[1, :, 36:].any(-1).all()


@many_tokens
@pytest.mark.filterwarnings("ignore:Running PyTorch code")
@pytest.mark.parametrize("kind", ["causal", "window"])
def test_many_tokens_have_a_second_derivative(kind):
    def slope(attention, *qkv):
        with sdpa_kernel(SDPBackend.MATH):
            y = attention(*qkv, mask_of(kind, 35, 35), 0.2, causal=kind == "causal")
            return torch.autograd.grad(y, qkv[0], torch.ones_like(y), create_graph=True)

    accuracy.assert_matches(
        partial(slope, attend_many), partial(slope, reference.attend), *heads(35, 35)
    )


@contextmanager
def replaced_sdpa():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(F, "scaled_dot_product_attention", partial(F.scaled_dot_product_attention))
        yield


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
@pytest.mark.parametrize(
    ("context", "mask", "options"),
    [
        (replaced_sdpa, None, {}),
        (BaseTorchFunctionMode, None, {}),
        (partial(sdpa_kernel, SDPBackend.MATH), None, {}),
        (partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION), None, {}),
        (partial(torch.autocast, DEVICE, *{torch.float16, torch.bfloat16} - {HALF}), None, {}),
        (nullcontext, None, {"dropout": 0.5}),
        (nullcontext, None, {"position_bias": torch.ones(1, 1, 5, 5).to(DEVICE, HALF)}),
        (nullcontext, torch.ones(1, 1, 5, 5).to(DEVICE, HALF), {}),
        (nullcontext, torch.ones(1, 4, 5, 5).to(DEVICE, torch.bool), {}),
    ],
)
def test_what_the_kernel_doesnt_compute_goes_to_sdpa(context, mask, options):
    arguments = SimpleNamespace(num_key_value_groups=2), *heads(5, 5), mask
    with context(), watching_the_kernel() as kernel:
        results = []
        for function in (partial(attend, sdpa_attention_forward), sdpa_attention_forward):
            torch.manual_seed(0)
            results.append(function(*arguments, **options)[0])
    assert torch.equal(*results) and not kernel.called


@settings(max_examples=15)
@given(st.integers(1, 2), st.integers(1, 140), st.integers(1, 140))
def test_a_mask_packs_into_bits_both_ways(batch, queries, keys):
    mask = accuracy.random(batch, 1, queries, keys) > 0
    by_query, by_key = mask_kernel.pack(mask, by_key=True)
    assert torch.equal(mask_kernel.unpack(by_query, keys), mask)
    assert torch.equal(mask_kernel.unpack(by_key, queries), mask.mT)
