"""The experts' op against its reference: every form, on every path, however the tokens fall."""

import pytest
import torch
from accuracy import DEVICE, DTYPES, assert_matches, random, results
from hypothesis import given, settings
from hypothesis import strategies as st

from kernelgen.checks.layer.routing import ROUTINGS
from kernelgen.compare.tensors import poisoned_memory
from kernelgen.templates.package._support.projection import unflatten
from kernelgen.templates.package.experts import Gate, kernel, mix, reference
from kernelgen.templates.package.experts.sort_kernel import sort

EXPERTS, HIDDEN, INNER, TOP_K = 4, 72, 40, 3
FORMS = {  # the gate, whether the weights are transposed, and whether there are biases
    "plain": (Gate("silu"), False, False),
    "gpt-oss": (Gate("quick_gelu", "interleaved"), True, True),
    "transposed": (Gate("gelu_tanh"), True, False),
    "ungated": (Gate("relu2", None), False, True),
}


def problem(form, tokens, dtype, sizes=(EXPERTS, HIDDEN, INNER)):
    """The gate, an index, and the tensors that have gradients."""
    (gate, transposed, biased), (experts, hidden, inner) = FORMS[form], sizes

    def projection(outputs, inputs):
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        weight = random(experts, *shape, dtype=dtype) / inputs**0.5
        bias = random(experts, outputs, dtype=dtype) if biased else None
        return weight.mT if transposed else weight, bias

    shares, index = random(tokens, experts).softmax(-1).topk(TOP_K)
    up, down = projection(inner * (2 if gate.pairing else 1), hidden), projection(hidden, inner)
    return gate, index, [random(tokens, hidden, dtype=dtype), shares.to(dtype), *up, *down]


def calls(gate, index):
    return [
        lambda x, shares, *weights, op=op: op(x, index, shares, *unflatten(weights), gate)
        for op in (mix, reference.mix)
    ]


def assert_right(gate, index, tensors, grad=True):
    with poisoned_memory():
        assert_matches(*calls(gate, index), *tensors, grad=grad)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (9, True)])
def test_each_form(form, tokens, grad):
    assert_right(*problem(form, tokens, torch.float32), grad)


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("tokens", "inner"), [(17, INNER), (50, 33), (200, INNER)])
def test_each_size_of_block_in_16_bits(form, tokens, inner, dtype):
    assert_right(*problem(form, tokens, dtype, (EXPERTS, HIDDEN, inner)))


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize(("form", "tokens", "grad"), [("plain", 1, False), ("gpt-oss", 9, True)])
def test_however_the_tokens_fall(routing, form, tokens, grad):
    gate, index, tensors = problem(form, tokens, torch.float16)
    index = ROUTINGS[routing](index, EXPERTS)
    tensors[1] = tensors[1][:, : index.shape[1]]
    assert_right(gate, index, tensors, grad)


def test_routing_weights_may_be_float32_and_indices_int32():
    gate, index, tensors = problem("plain", 5, torch.float16)
    ours, stock = calls(gate, index.int())
    tensors[1] = tensors[1].float()
    for found, wanted in zip(
        results(ours, tensors, True), results(stock, tensors, True), strict=True
    ):
        torch.testing.assert_close(found, wanted, rtol=0.01, atol=0.02)


@pytest.mark.parametrize(
    ("trained", "steps"),
    [(0, "multiply multiply"), (1, "multiply"), (2, "multiply outer"), (4, "multiply outer")],
    ids=["input", "routing weights", "up", "down"],
)
def test_the_backward_skips_what_is_frozen(trained, steps, monkeypatch):
    gate, index, tensors = problem("plain", 5, torch.float32)
    leaf = tensors[trained].requires_grad_()
    ours, stock = (call(*tensors).square().sum() for call in calls(gate, index))
    ran = []

    def note(name, step):
        monkeypatch.setattr(
            kernel, step.__name__, lambda *a, **k: ran.append(name) or step(*a, **k)
        )

    note("multiply", kernel.multiply)
    note("outer", kernel.outer_products)
    found, wanted = (torch.autograd.grad(loss, leaf) for loss in (ours, stock))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert ran == steps.split()


def test_one_tokens_nan_reaches_no_other_token():
    gate, index, tensors = problem("plain", 9, torch.float16)
    tensors[0][3] = torch.nan
    y, dx, *_ = results(calls(gate, index)[0], tensors, True)
    for rows in (y, dx):
        assert rows.isnan().any(1).nonzero().tolist() == [[3]]


def test_tensors_that_do_not_fit_together_are_refused():
    gate, index, (x, *rest) = problem("plain", 2, torch.float32)
    with pytest.raises(ValueError, match="don't fit together"):
        calls(gate, index)[0](x[:, :-1], *rest)


@settings(max_examples=10)
@given(st.integers(1, 200), st.sampled_from([1, 5, 16]), st.sampled_from([16, 64]))
def test_the_sort_is_stable_and_no_block_spans_two_experts(tokens, experts, block):
    generator = torch.Generator().manual_seed(tokens)
    index = torch.randint(experts + 2, (tokens, 2), generator=generator).to(DEVICE)
    order, chosen = sort(index, experts, block), index.flatten()
    assert (order.rows[chosen >= experts] == -1).all()
    start = 0
    for expert in range(experts):
        slots = (chosen == expert).nonzero().flatten().tolist()
        rows = list(range(start, start + len(slots)))
        assert order.bounds[2 * expert : 2 * expert + 2].tolist() == [start, start + len(slots)]
        assert order.rows[slots].tolist() == rows and order.slots[rows].tolist() == slots
        assert all(order.owners[row // block] == expert for row in rows[::block])
        start += -(-len(slots) // block) * block
    assert order.bounds[-1] == start <= len(order.slots)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["plain", "gpt-oss"])
def test_many_tiles_are_right_and_the_same_bits_each_time(form):
    gate, index, tensors = problem(form, 3001, torch.bfloat16, (13, 712, 328))
    index = index.masked_fill(index == 5, 13)
    assert_right(gate, index, tensors)
    first, second = (results(calls(gate, index)[0], tensors, True) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (300, True)])
def test_a_cuda_graph_follows_a_new_routing(tokens, grad):
    gate, index, tensors = problem("plain", tokens, torch.bfloat16)
    ours, graph = calls(gate, index)[0], torch.cuda.CUDAGraph()

    def step():
        x = tensors[0].detach().requires_grad_(grad)
        y = ours(x, *tensors[1:])
        return [y, *(torch.autograd.grad(y, x, y.detach()) if grad else ())]

    step()
    with torch.cuda.graph(graph):
        replayed = step()
    index.copy_((index + 1) % (EXPERTS + 1))
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


def assert_near(found, wanted):
    assert (found.float() - wanted.float()).norm() <= 0.01 * wanted.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "grad"), [(1, False), (16, True), (12_000, True)])
def test_weights_past_two_to_the_31(tokens, grad):
    """The last experts of 520 must give what they give alone."""
    gate, index, tensors = problem("plain", tokens, torch.bfloat16, (4, 2048, 1024))
    wanted = results(calls(gate, index)[0], tensors, grad)
    for place in (2, 4):
        tensors[place] = torch.nn.functional.pad(tensors[place], (0, 0, 0, 0, 516, 0))
    assert tensors[2][:516].numel() > 2**31
    for ours, alone in zip(
        results(calls(gate, index + 516)[0], tensors, grad), wanted, strict=True
    ):
        assert_near(ours[-len(alone) :], alone)


@pytest.mark.gpu
def test_activations_past_two_to_the_31():
    """The last tokens must get what they get alone. Those before them add no gradient."""
    gate, index, tensors = problem("plain", 64, torch.bfloat16, (4, 2048, 32))
    before = 2**31 // (2048 * TOP_K) + 1
    wanted = results(calls(gate, index)[0], tensors, True)

    def after_others(x, shares, *weights):
        x, shares = (torch.nn.functional.pad(t, (0, 0, before, 0)) for t in (x, shares))
        others = index.new_zeros(before, TOP_K)
        return mix(x, torch.cat([others, index]), shares, *unflatten(weights), gate)[
            before:
        ].clone()

    for ours, alone in zip(results(after_others, tensors, True), wanted, strict=True):
        assert_near(ours, alone)
