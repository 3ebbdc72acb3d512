from functools import partial

import pytest
import torch
from accuracy import DEVICE, DTYPES, assert_matches, random

from kernelgen.templates.package._support import runtime
from kernelgen.templates.package.layer_norm import layer_norm
from kernelgen.templates.package.layer_norm import reference as layer_reference
from kernelgen.templates.package.rms_norm import reference, rms_norm

llama = partial(rms_norm, eps=1e-6, cast_first=True)
llama_reference = partial(reference.rms_norm, eps=1e-6, cast_first=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 7), (0, 16), (2, 37, 128), (9, 576), (3, 4097)])
def test_awkward_shapes(shape, dtype):
    x, weight = random(*shape, dtype=dtype), random(shape[-1], dtype=dtype)
    assert_matches(llama, llama_reference, x, weight)


def test_a_width_of_one():
    assert_matches(llama, llama_reference, 1e-3 * random(5, 1), random(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("weighted", "offset"), [(False, 0.0), (True, 1.0)])
def test_rms_norm_variants(weighted, offset, dtype):
    kernel, plain = (partial(f, eps=1e-5, offset=offset) for f in (rms_norm, reference.rms_norm))
    weight = random(48, dtype=dtype) if weighted else None
    assert_matches(kernel, plain, random(70, 48, dtype=dtype) + 1, weight)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("parameters", "variant"), [(1, {}), (2, {}), (2, {"centered": False})])
def test_layer_norm_variants(parameters, variant, dtype):
    weight, bias = (random(48, dtype=dtype, seed=i) if i < parameters else None for i in range(2))
    pair = (partial(f, eps=1e-5, **variant) for f in (layer_norm, layer_reference.layer_norm))
    assert_matches(*pair, random(70, 48, dtype=dtype) + 1, weight, bias)


@pytest.mark.parametrize("cast_first", [False, True])
def test_the_planners_reference_is_rms_norm_when_not_centered(cast_first):
    x, weight = random(5, 48, dtype=torch.float16) + 1, random(48)
    general = layer_reference.layer_norm(x, weight, None, 1e-6, False, 1.0, cast_first)
    assert torch.equal(general, reference.rms_norm(x, weight, 1e-6, 1.0, cast_first))


def test_an_rmsnorm_project_holds_nothing_of_layernorm(rmsnorm_project):
    (op,) = rmsnorm_project.glob("torch-ext/*/*norm")
    code = "".join(path.read_text() for path in op.glob("*.py")).lower()
    assert "def rms_norm_backward" in code
    assert "bias" not in code and "center" not in code


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, ::2],
        lambda x: x.transpose(0, 1),
        lambda x: x[:, -1:],
        lambda x: x.flatten()[1:65].view(2, 32),
    ],
)
def test_views_and_unaligned_memory(view):
    x = random(3, 5, 32)
    llama(x, random(32))  # leaves the code for aligned memory in the launch cache
    assert_matches(llama, llama_reference, view(x), random(view(x).shape[-1]))


def test_an_expanded_gradient_and_a_residual_are_left_alone():
    x, weight = random(4, 32).requires_grad_(), random(32)
    before = x.detach().clone()
    (found,) = torch.autograd.grad((llama(x, weight) + x).sum(), x)
    (wanted,) = torch.autograd.grad((llama_reference(x, weight) + x).sum(), x)
    torch.testing.assert_close(found, wanted)
    assert torch.equal(x, before)


def test_a_small_weight_is_added_to_one_in_float32():
    x, weight = random(4, 64), torch.full((64,), 1e-3, dtype=torch.bfloat16, device=DEVICE)
    unit = rms_norm(x, None, 1e-6)
    torch.testing.assert_close(rms_norm(x, weight, 1e-6, offset=1.0), unit * (1 + weight.float()))


def test_a_float32_weight_promotes_as_under_autocast():
    assert llama(random(4, 32, dtype=torch.float16), random(32)).dtype == torch.float32


def test_a_row_too_wide_for_the_kernel_is_right_and_warns_once(monkeypatch, recwarn):
    monkeypatch.setattr(runtime, "_warned", set())
    x, weight = random(2, 102_400), random(102_400)
    assert_matches(llama, llama_reference, x, weight)
    llama(x, weight)
    assert ["widths from 1 to 32768" in str(w.message) for w in recwarn] == [True]


@pytest.mark.thorough
def test_compiles_whole_for_two_lengths():
    backend = "inductor" if DEVICE == "cuda" else "aot_eager"
    compiled = torch.compile(lambda x, w: llama(x, w), fullgraph=True, backend=backend)
    for rows in (3, 5):
        assert_matches(compiled, llama_reference, random(rows, 32), random(32))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31():
    x = torch.randn(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    weight = random(256, dtype=torch.bfloat16)
    y = llama(x, weight)
    y.backward(x.detach().flip(1))
    tail = x.detach()[-16:].requires_grad_()
    wanted = llama(tail, weight)
    wanted.backward(tail.detach().flip(1))
    assert torch.equal(y[-16:], wanted)
    assert torch.equal(x.grad[-16:], tail.grad)


@pytest.mark.gpu
def test_replays_in_a_cuda_graph():
    x, weight = random(4, 256), random(256)
    llama(x, weight)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = llama(x, weight)
    x.copy_(random(4, 256, seed=1))
    graph.replay()
    torch.testing.assert_close(y, llama_reference(x, weight))
