"""The fused sampler keeps the tokens that Transformers' warpers keep, and draws the same one."""

import subprocess
import sys

import pytest
import torch
from accuracy import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from kernelgen.templates.package.generation import sampling_kernel
from kernelgen.templates.package.generation.sampling import with_fused_sampling


def warpers(temperature, top_k, top_p):
    pairs = (
        (TemperatureLogitsWarper, temperature),
        (TopKLogitsWarper, top_k),
        (TopPLogitsWarper, top_p),
    )
    return [kind(value) for kind, value in pairs if value is not None]


def draw(processors, scores, seed):
    """As the loop of `generate` does."""
    torch.manual_seed(seed)
    warped = LogitsProcessorList(processors)(None, scores)
    tokens = torch.multinomial(torch.nn.functional.softmax(warped, dim=-1), num_samples=1)
    return tokens.tolist(), torch.rand(1, device=DEVICE).item()


@settings(max_examples=30)
@given(
    st.sampled_from([None, 0.5, 2.0]),
    st.sampled_from([None, 1, 5, 50, 150, 10**6]),
    st.sampled_from([None, 0.0, 0.3, 0.9]),
    st.sampled_from([3, 97, 2500]),
    st.integers(0, 1000),
)
def test_a_seed_gives_stocks_token_and_scores(temperature, top_k, top_p, vocabulary, seed):
    scores = (
        3 * torch.randn(2, vocabulary, generator=torch.Generator().manual_seed(seed)) - seed % 9
    )
    scores[0, 1 :: 1 + seed % 4] = -torch.inf
    scores, stock = scores.to(DEVICE), warpers(temperature, top_k, top_p)
    (fused,) = with_fused_sampling(stock, returns_scores=False)
    assert draw([fused], scores, seed) == draw(stock, scores, seed)
    lists = with_fused_sampling(stock, returns_scores=True), stock
    torch.testing.assert_close(*(LogitsProcessorList(each)(None, scores) for each in lists))


@pytest.mark.parametrize(("top_k", "top_p"), [(3, 1.0), (3, 0.51), (300, 0.77)])
def test_top_k_keeps_every_tie_and_top_p_only_as_many_as_it_needs(top_k, top_p):
    scores = torch.stack([torch.zeros(300), -(torch.arange(300.0) % 7)]).to(DEVICE)
    scores[0, ::2] = -0.0
    wanted = LogitsProcessorList(warpers(None, top_k, top_p if top_p < 1 else None))(None, scores)
    found = sampling_kernel.warp(scores, 1.0, top_k, top_p)
    assert found.sort().values.equal(wanted.sort().values)  # a CPU's sort picks other ties
    for _ in range(5):
        noise = torch.empty_like(scores).exponential_()
        tokens = sampling_kernel.draw(scores, noise, 1.0, top_k, top_p)
        assert tokens[:, 0].equal((found.softmax(-1) / noise).argmax(-1))


def test_other_processors_keep_their_places():
    heat, top_k, top_p = warpers(0.5, 5, 0.9)
    other, odd = MinPLogitsWarper(0.1), TopKLogitsWarper(5, filter_value=-100.0)
    before, sampler, after = with_fused_sampling([other, heat, top_k, top_p, other], False)
    assert (before, after, sampler.draws) == (other, other, False)
    *kept, sampler = with_fused_sampling([heat, odd, top_p], False)
    assert (kept, sampler.warpers, sampler.draws) == ([heat, odd], (None, None, top_p), True)


@pytest.mark.gpu
def test_scores_that_stock_refuses_are_refused():
    """In another process, whose use of the GPU the assertion ends."""
    program = f"""if 1:
        import torch, {sampling_kernel.__name__} as kernel
        scores = torch.zeros(1, 40, device="cuda")
        scores[0, 37] = torch.nan
        kernel.warp(scores, 1.0, 5, 1.0).tolist()"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode and "NaN or inf" in ended.stdout + ended.stderr
