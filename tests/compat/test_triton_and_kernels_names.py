"""These fail when a private name of Triton or `kernels` moves, or stops meaning the same."""

import inspect

import pytest
import torch
from transformers.integrations import hub_kernels

from kernelgen.compat import kernels as loader
from kernelgen.compat import triton as compat
from kernelgen.compat.distributed import use_cpu_as_accelerator

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="needs the interpreter")


@triton.jit
def add_up(x, out, n, REPEATS: tl.constexpr):
    values = tl.load(x + tl.arange(0, 4), mask=tl.arange(0, 4) < n, other=0.0)
    for _ in range(REPEATS):
        tl.store(out, tl.sum(values))


@triton.autotune([triton.Config({"N": 16}), triton.Config({"N": 16}, num_warps=2)], key=[])
@triton.jit
def square_and_tanh(x, square, tanh, N: tl.constexpr):
    offsets = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    block = tl.load(x + offsets)
    tl.store(square + offsets, tl.dot(block, block))
    tl.store(tanh + offsets, libdevice.tanh(block))


@interpreted
def test_the_language_is_patched_once_however_many_helpers_a_kernel_calls(monkeypatch):
    compat.speed_up_interpreter()
    patches, patch_core = [], interpreter._patch_lang_core
    monkeypatch.setattr(
        interpreter, "_patch_lang_core", lambda *args: (patches.append(1), patch_core(*args))
    )
    out, counts = torch.zeros(1), []
    for repeats in (1, 2, 5):  # the first launch also rewrites the helpers
        patches.clear()
        add_up[(1,)](torch.ones(4), out.zero_(), 3, repeats)
        counts.append(len(patches))
    assert out.item() == 3 and counts[1] == counts[2] > 0
    assert interpreter.interpreter_builder.options.sanitize_overflow is False


@triton.jit
def count_up(out, n):
    for index in range(n):
        tl.store(out + index, index)


@interpreted
def test_a_loop_bound_works_where_triton_leaves_it_to_numpy(monkeypatch):
    """Triton 3.6 defines `__index__` as below, which NumPy refuses from 2.4 on."""

    def as_in_triton_3_6(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data))

    patch_tensor = interpreter._patch_lang_tensor
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", as_in_triton_3_6)
    monkeypatch.setattr(interpreter, "_patch_lang", interpreter._patch_lang)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", interpreter.GridExecutor.__call__)
    compat.speed_up_interpreter.__wrapped__()
    count_up[(1,)](out := torch.zeros(3), 3)
    assert out.tolist() == [0, 1, 2]


@interpreted
def test_launches_and_unmasked_addresses_are_seen():
    x, out, seen = torch.ones(4), torch.zeros(1), []

    def on_launch(function, args, kwargs, run):
        seen.append((function.__name__, args[2], kwargs))
        run()

    with (
        compat.intercepting_launches(on_launch),
        compat.watching_memory(lambda access, at: seen.append((access, at.tolist()))),
    ):
        add_up[(1,)](x, out, 2, REPEATS=1)
    assert seen == [
        ("add_up", 2, {"REPEATS": 1}),
        ("tl.load", [x.data_ptr(), x.data_ptr() + 4]),
        ("tl.store", [out.data_ptr()]),
    ]
    assert compat.kernel_name(add_up) == (__name__, "add_up") and compat.kernel_name(x) is None


@interpreted
def test_autotuning_libdevice_and_tf32_are_emulated():
    x, square, tanh = torch.eye(16) * (1 + 2**-12), torch.empty(16, 16), torch.empty(16, 16)
    with compat.emulating_gpu():
        square_and_tanh[(1,)](x, square, tanh)
    assert torch.equal(square, torch.eye(16)) and torch.equal(tanh, x.tanh())


def test_the_loader_prefers_a_binary_and_matches_gpus():
    binary = "torch29-cxx11-cu128-x86_64-linux"
    assert loader.hides(binary, "torch-cuda") and not loader.hides(binary, "torch-cpu")
    assert loader.drops_gpus(["8.0", "9.0"], ["9.0"]) and not loader.drops_gpus(["8.6"], ["8.0"])


def test_the_placeholder_forward_has_the_name_that_is_looked_for():
    assert "def _noop_forward(" in inspect.getsource(hub_kernels)
    assert not loader.is_placeholder(torch.nn.Linear.forward)


def test_torch_asks_the_private_function_for_its_accelerator(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_accelerator", torch._C._get_accelerator)
    use_cpu_as_accelerator()
    assert torch._C._get_accelerator().type == "cpu"
    import transformers.distributed.utils as sharding

    assert "_C._get_accelerator(" in inspect.getsource(sharding)
