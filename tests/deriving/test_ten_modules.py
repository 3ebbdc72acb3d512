"""Ten real modules that have no recipe, called directly and as projects."""

import ast
import re

import pytest
import torch
from accuracy import DEVICE, DTYPES
from derived_code import Layer, assert_same
from ten_modules import MODULES, make

import kernelgen
from kernelgen.core.project import open_project
from kernelgen.render.python import formatted


@pytest.mark.parametrize("name", MODULES)
def test_a_kernel_from_one_width_is_right_at_another(name):
    stock, args = make(name, 24)
    layer = Layer(stock, *args)
    stock, args = make(name, 40)
    assert_same(layer.on(stock), stock, *args)


@pytest.mark.thorough
@pytest.mark.parametrize("name", MODULES)
def test_true_sizes_in_every_dtype_and_in_train(name):
    stock, args = make(name, 24)
    layer = Layer(stock, *args)
    # On a CPU, BitNet's matrices in float64 would take most of this file's time.
    stock, args = make(name, 640 if (name, DEVICE) == ("BitNetMLP", "cpu") else MODULES[name][1])
    for dtype in DTYPES:
        assert_same(layer.on(stock), stock, *args, dtype=dtype)
    assert_same(layer.on(stock.train()), stock, *args)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODULES)
def test_gradients_repeat_bit_for_bit_and_the_layer_compiles(name):
    stock, args = make(name, MODULES[name][1])
    ours = Layer(stock, *args).on(stock).cuda().bfloat16()
    args = [torch.cat([x] * 150).cuda().bfloat16().requires_grad_() for x in args]

    def results(module):
        output = module(*args)
        return output, *torch.autograd.grad(output, [*args, *ours.parameters()], output.detach())

    first = results(ours)
    torch.compiler.reset()
    for again in (ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        assert all(map(torch.equal, first, results(again)))


def test_a_constant_row_is_centred_to_exactly_zero():
    stock, args = make("ModernBertPredictionHead", 24)
    ((name, module),) = Layer(stock, *args).ops.items()
    x, weight = torch.randn(64, 1, device=DEVICE), torch.ones(1, device=DEVICE)
    assert not getattr(module, name)(x, weight, 1e-5).any()
    # Only a GPU fuses a multiplication into the subtraction.
    assert module.kernel._forward.grid(64, 1).launch.settings["enable_fp_fusion"] is False


def test_the_gated_norm_reads_as_its_source_does():
    stock, args = make("Qwen3NextRMSNormGated", 24)
    files = Layer(stock, *args).code.files
    (source,) = (formatted(text) for path, text in files.items() if path.endswith("kernel.py"))
    forward = next(n for n in ast.parse(source).body if isinstance(n, ast.FunctionDef))
    assert forward.end_lineno - forward.body[0].lineno < 25
    assert "hidden_states *= tl.rsqrt(variance + variance_epsilon)" in source
    assert "silu(gate)" in ast.get_docstring(ast.parse(source))
    assert not re.search(r"\b(24|1e-06|[a-z]+_\d)\b", source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("Qwen3NextRMSNormGated", "qwen3_next"),
        ("BambaRMSNormGated", "bamba"),
        ("Zamba2RMSNormGated", "zamba2"),
        ("Dinov2LayerScale", "dinov2"),
        ("NoNorm", "mobilebert"),
        ("Snake1d", "dac"),
        ("XIELUActivation", "apertus"),
        ("BertSelfOutput", "bert"),
        ("ModernBertPredictionHead", "modernbert"),
        ("BitNetMLP", "bitnet"),
    ],
)
def test_the_project_passes_every_check_with_no_edit(name, model, tmp_path):
    root = kernelgen.new("my-op", replaces=name, model=model, out=tmp_path).root
    assert open_project(root).kernels[0].recipe == "derived"
    report = kernelgen.check(root)
    assert not [(result.name, result.detail) for result in report.with_status("failed")]
    print(*(f"{r.status} {r.name}: {r.detail}" for r in report.checks), sep="\n")
    passed = {result.name for result in report.with_status("passed")}
    assert {"forward", "backward", "kernel-ran"} <= passed
    assert "sizes" in passed or (model, DEVICE) == ("dac", "cpu")  # that twin is too large there
