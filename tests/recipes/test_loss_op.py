"""The fused loss as an op, against float64, on both routes to the weight's gradient."""

from unittest.mock import patch

import pytest
import torch
from accuracy import DEVICE, bound
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from kernelgen.templates.package.loss import chunks, kernel, linear_cross_entropy, reference, tuning

HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16
ROUTES = ["recomputed", "summed"]


def taking(route):
    return patch.object(tuning, "recomputes", return_value=route == "recomputed")


@pytest.fixture(params=ROUTES)
def route(request):
    with taking(request.param):
        yield request.param


def problem(tokens, width, vocabulary, dtype=torch.float32, bias=True):
    generator = torch.Generator().manual_seed(tokens + vocabulary)
    shapes = [(tokens, width), (vocabulary, width), (vocabulary,)][: 2 + bias]
    tensors = [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]
    tensors[1] /= width**0.5
    return tensors, torch.randint(vocabulary, (tokens,), generator=generator).to(DEVICE)


def results(op, tensors, *rest, upstream=0.375, frozen=()):
    leaves = [t.detach().requires_grad_(i not in frozen) for i, t in enumerate(tensors)]
    loss = op(*[*leaves, None][:3], *rest)
    return [loss, *torch.autograd.grad(upstream * loss, [t for t in leaves if t.requires_grad])]


def assert_right(tensors, *rest, **options):
    exact = results(reference.linear_cross_entropy, [t.double() for t in tensors], *rest, **options)
    plain = results(reference.linear_cross_entropy, tensors, *rest, **options)
    found = results(linear_cross_entropy, tensors, *rest, **options)
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert (ours - truth).abs().max() <= bound(theirs, truth)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
def test_an_odd_vocabulary_with_a_bias_a_scale_and_a_cap(route, dtype):
    tensors, targets = problem(4, 8, 1101, dtype)
    targets[0], targets[1] = 1100, -100
    assert_right(tensors, targets, -100, 2.5, 3.0)


@pytest.mark.thorough
@settings(max_examples=25)
@given(
    tokens=st.integers(1, 7),
    vocabulary=st.sampled_from([2, 63, 64, 1024, 1025, 2056]),
    bias=st.booleans(),
    ignore_index=st.sampled_from([-100, 0, 1]),
    scale=st.sampled_from([1.0, 0.0625, 8.0]),
    cap=st.sampled_from([None, 2.0, 30.0]),
    frozen=st.sampled_from([(), (0,), (1,)]),
    route=st.sampled_from(ROUTES),
)
def test_any_variant(tokens, vocabulary, bias, ignore_index, scale, cap, frozen, route):
    tensors, targets = problem(tokens, 8, vocabulary, bias=bias)
    targets[1::3] = ignore_index
    with taking(route):
        assert_right(tensors, targets, ignore_index, scale, cap, frozen=frozen)


def test_a_confident_wrong_answer_survives_logits_that_are_rounded_another_way():
    logits, targets = torch.tensor([[30.0, 0.0]], device=DEVICE), torch.tensor([1], device=DEVICE)
    per_token = [targets, *torch.empty(3, 1, device=DEVICE)]
    variant, again = kernel.Variant(-100, 1.0, None), logits + 0.125  # an ulp of bfloat16
    kernel.by_rows(logits, per_token, 2, variant, with_gradient=True)
    kernel.by_columns(again, per_token, logits.new_ones(()), 0, variant)
    torch.testing.assert_close(again, logits / kernel.GAIN)


@given(length=st.integers(2, 10**6), most=st.sampled_from([1024, 4096, 16384]))
def test_a_chunk_is_never_everything_nor_over_the_limit(length, most):
    assert 0 < chunks._chunk_size(length, most) <= min(most, length - 1)


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary", "expected"),
    [(2048, 1024, 151936, True), (2048, 4096, 151936, False), (4096, 1024, 151936, False)],
)
def test_logits_are_recomputed_where_that_is_cheap_and_saves_much(
    tokens, width, vocabulary, expected
):
    hidden, weight = (torch.empty(rows, width, device="meta") for rows in (tokens, vocabulary))
    assert tuning.recomputes(hidden, weight) == expected


def test_float32_tensors_under_autocast(route):
    tensors, targets = problem(3, 8, 101)

    def cast(op):
        return torch.autocast(DEVICE, HALF)(op)

    exact = results(reference.linear_cross_entropy, tensors, targets)
    plain = results(cast(reference.linear_cross_entropy), tensors, targets)
    found = results(cast(linear_cross_entropy), tensors, targets)
    for ours, theirs, truth in zip(found[1:], plain[1:], exact[1:], strict=True):
        assert ours.dtype == torch.float32
        assert 0 < (ours - truth).norm() < 2 * (theirs - truth).norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mean_over_no_label_has_zero_gradients(route, compiled):
    tensors, targets = problem(2, 4, 16)
    # A compiled graph keeps the ignored tokens, and the kernels have to skip them.
    with patch("torch.compiler.is_compiling", return_value=compiled):
        loss, *grads = results(linear_cross_entropy, tensors, targets.fill_(-100), upstream=1e999)
    assert loss == 0
    assert [g.count_nonzero().item() for g in grads] == [0, 0, 0]


@pytest.mark.parametrize("target", [16, -1])
def test_a_target_out_of_bounds_is_an_error(target):
    tensors, targets = problem(2, 4, 16)
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        linear_cross_entropy(*tensors, targets.fill_(target))


def test_float16_keeps_probabilities_too_small_for_it(route):
    (hidden, weight, bias), targets = problem(2, 4, 16, torch.float16)
    bias[5] = -18.0  # a probability of about 1e-9
    targets.fill_(0)
    found, exact = (
        results(op, [t.to(dtype) for t in (hidden, weight, bias)], targets, upstream=2.0**12)[2][5]
        for op, dtype in [
            (linear_cross_entropy, torch.float16),
            (reference.linear_cross_entropy, torch.float64),
        ]
    )
    assert 0 < exact.abs().max() < 1e-4
    torch.testing.assert_close(found.double(), exact, rtol=0.05, atol=2e-7)


@pytest.mark.thorough
def test_the_weights_gradient_is_summed_in_float32():
    """Each of 40 chunks adds under half an ulp of float16 to what the first one left."""
    hidden = torch.full((41, 1), 2.0**-12, dtype=torch.float16, device=DEVICE)
    hidden[0] = 1.0
    tensors = [hidden, hidden.new_zeros(8, 1)]
    targets = torch.zeros(41, dtype=torch.int64, device=DEVICE)
    with taking("summed"), patch.object(tuning, "TOKENS_WHEN_SUMMING", 1):
        dweight = results(linear_cross_entropy, tensors, targets, upstream=1.0)[2]
    assert dweight[1].item() == (1 + 40 * 2.0**-12) / 8


def test_ignored_tokens_and_a_frozen_head_cost_no_matmul():
    tensors, targets = problem(4, 4, 16, bias=False)

    def matmuls(targets, **options):
        with taking("summed"), FlopCounterMode(display=False) as counter:
            results(linear_cross_entropy, tensors, targets, **options)
        return counter.get_total_flops() / (2 * 4 * 4 * 16)

    assert matmuls(targets) == 3
    assert matmuls(targets, frozen=(1,)) == 2
    assert matmuls(targets.where(torch.arange(4, device=DEVICE) < 2, -100)) == 1.5


def test_the_kernels_only_ever_see_a_part_of_the_logits(route):
    tensors, targets = problem(4, 4, 256)
    with (
        patch.object(kernel, "by_rows", wraps=kernel.by_rows) as rows,
        patch.object(kernel, "by_columns", wraps=kernel.by_columns) as columns,
    ):
        results(linear_cross_entropy, tensors, targets)
    held = [
        call.args[0].untyped_storage().nbytes() for call in rows.mock_calls + columns.mock_calls
    ]
    assert held == [4 * 4 * 256 // 2] * (4 if route == "recomputed" else 2)


@pytest.mark.filterwarnings("ignore:Running PyTorch code")
def test_a_second_derivative_and_a_second_backward_pass():
    tensors, targets = problem(2, 4, 16)
    found = []
    for op in (linear_cross_entropy, reference.linear_cross_entropy):
        leaves = [t.clone().requires_grad_() for t in tensors]
        loss = op(*leaves, targets)
        plain = torch.autograd.grad(loss, leaves, retain_graph=True)
        first = torch.autograd.grad(loss, leaves, create_graph=True)
        found.append([plain, torch.autograd.grad(sum(g.square().sum() for g in first), leaves)])
    torch.testing.assert_close(*found)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [50257, 151936])
def test_true_sizes_in_bfloat16(route, vocabulary):
    tensors, targets = problem(2501, 256, vocabulary, torch.bfloat16, bias=vocabulary == 50257)
    targets[::7] = -100
    assert_right(tensors, targets)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_labels(route):
    tensors, targets = problem(300, 64, 1000, torch.bfloat16)
    results(linear_cross_entropy, tensors, targets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = results(linear_cross_entropy, tensors, targets)
    targets[::2] = -100
    graph.replay()
    eager = results(linear_cross_entropy, tensors, targets)
    torch.testing.assert_close(replayed, eager, rtol=2e-2, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [1001, 32768])  # one for each route
def test_inductor_keeps_the_kernels(vocabulary):
    tensors, targets = problem(300, 64, vocabulary, torch.bfloat16)
    targets[::2] = -100
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=False)
    with patch.object(kernel, "by_rows", wraps=kernel.by_rows) as rows:
        found = results(compiled, tensors, targets)
    assert rows.called
    eager = results(linear_cross_entropy, tensors, targets)
    torch.testing.assert_close(found, eager, rtol=2e-2, atol=1e-4)
