"""Whole runs through the real loader, with the CPU's clock in place of the GPU's."""

from functools import partial

import pytest
import torch
from bench_support import Cpu, bench_on_cpu, failures, write_project
from safetensors.torch import save_file
from torch._dynamo.testing import CompileCounter
from transformers.models.qwen3 import modeling_qwen3

from kernelgen.benchmark import card_section, run, workloads
from kernelgen.benchmark.agenda import Workload
from kernelgen.benchmark.contenders import Contenders, load_contenders, load_stock, random_weights
from kernelgen.benchmark.liger import Liger, take_back_patches
from kernelgen.benchmark.shares import time_shares
from kernelgen.loading.package import open_package
from kernelgen.model import project_model, resolve_model, with_examples

pytestmark = pytest.mark.usefixtures("quick")


def names(case):
    return [figure.name for figure in case.figures]


def test_every_kernel_is_timed_at_each_size_that_it_replaces(tmp_path):
    project = write_project(tmp_path)
    results = bench_on_cpu(project, shapes=["1", "300+backward"])
    assert failures(results) == {}
    cases = {case.title: case for case in results.cases}
    assert list(cases) == [
        *("Fusion 1x64x96", "Fusion 300x64x96+backward"),
        *("Rope 4x16", "Rope 1200x16+backward"),
        *("Norm 4x16", "Norm 1200x16+backward", "Norm 1x64", "Norm 300x64+backward"),
    ]
    assert names(cases["Norm 1x64"]) == ["stock", "kernel", "F.rms_norm", "nn.RMSNorm", "copy"]
    assert names(cases["Fusion 1x64x96"]) == ["stock", "kernel", "weights read once"]
    norm, fusion = cases["Norm 300x64+backward"], cases["Fusion 300x64x96+backward"]
    assert (norm.work, norm.unit) == (pytest.approx((5 * 300 + 2.5) * 64 * 2 / 1e9), "GB/s")
    assert (fusion.work, fusion.unit) == (pytest.approx(18 * 300 * 64 * 96 / 1e12), "TFLOP/s")
    assert all(figure.device.median > 0 for case in results.cases for figure in case.figures)
    assert "| Norm 1x64 | device |" in card_section(project)


def test_a_shape_builds_its_kernels_at_any_width(tmp_path):
    results = bench_on_cpu(write_project(tmp_path), shapes=["3x577", "2x40x56", "5x577"])
    assert failures(results) == {}
    assert [case.title for case in results.cases] == ["Norm 3x577", "Norm 5x577", "Fusion 2x40x56"]
    assert results.cases[2].work == pytest.approx((3 * 40 * 56 + 5 * 40) * 2 / 1e9)


def test_the_whole_model_runs_every_workload(tmp_path):
    results = bench_on_cpu(write_project(tmp_path), only=["model"])
    assert failures(results) == {}
    titles = ["generate 3 tokens", "prefill 2x12", "decode token 6", "train 2x12"]
    titles.append("static 2 tokens")
    assert [case.title for case in results.cases] == titles
    assert all(case.rate(figure) > 0 for case in results.cases for figure in case.figures)


def test_workloads_at_other_sizes_on_quantised_weights(tmp_path):
    only = ["generate:3x8", "decode:2x7", "train", "lora:1x6"]
    results = bench_on_cpu(write_project(tmp_path, ["rmsnorm"]), only=only, quantized="nf4")
    assert failures(results) == {}
    assert [(case.title, case.work) for case in results.cases] == [
        ("generate 3 tokens after 3x8 in nf4", 9),
        ("decode token 8 of 2 rows in nf4", 2),
        ("lora 1x6 in nf4", 6),
    ]
    dense = bench_on_cpu(write_project(tmp_path, ["rmsnorm"]), only=["decode"])
    assert results.cases[1].figures[0].peak_bytes < 0.6 * dense.cases[0].figures[0].peak_bytes


def test_the_fine_tuning_workloads_leave_the_models_as_they_were(tmp_path):
    names = ["lora", "lora-decode", "autocast"]
    results = bench_on_cpu(write_project(tmp_path, ["rmsnorm"]), only=names)
    assert failures(results) == {}
    assert [case.subject for case in results.cases] == names
    lora, _, autocast = (case.figures[0].peak_bytes for case in results.cases)  # of the weights
    plain = bench_on_cpu(write_project(tmp_path, ["rmsnorm"]), only=["train"]).cases[0].figures[0]
    assert plain.peak_bytes < lora and autocast == 2 * plain.peak_bytes


def test_a_wrong_kernel_is_not_timed_and_the_rest_are(tmp_path):
    project = write_project(tmp_path, edit=("silu(gate) * up", "silu(up) * gate"))
    results = bench_on_cpu(project, shapes=["2"], only=["model"])
    wrong = failures(results)
    assert [title.split()[0] for title, _ in wrong] == [
        *("Fusion", "generate", "prefill", "decode", "train", "static")
    ]
    assert all(name == "kernel" and "is wrong" in why for (_, name), why in wrong.items())
    assert not results.ok
    assert results.verdicts[0].pays is False
    assert results.verdicts[2].speedup > 0
    assert card_section(project) is None


@pytest.mark.parametrize(
    "cut", ["hidden_states.detach(), self.weight", "hidden_states, self.weight.detach()"]
)
def test_a_cut_gradient_fails_only_the_backward_case(tmp_path, cut):
    edit = ("hidden_states, self.weight", cut)
    project = write_project(tmp_path, ["rmsnorm"], edit)
    results = bench_on_cpu(project, shapes=["2x64", "2x64+backward"])
    assert list(failures(results)) == [("Norm 2x64+backward", "kernel")]


def test_a_kernel_that_replaces_nothing_is_a_failure(tmp_path):
    results = bench_on_cpu(write_project(tmp_path, ["rope"], model_type="olmo2"), shapes=["1"])
    assert not results.ok
    assert results.verdicts[0].pays is None


def test_copies_of_a_layer_share_one_compiled_graph(tmp_path, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    results = bench_on_cpu(write_project(tmp_path, ["norm-mlp"]), shapes=["2"], peers=["compile"])
    assert failures(results) == {}
    assert "torch.compile" in names(results.cases[0])
    assert counter.frame_count == 1


def test_each_model_is_compiled_once_for_the_decode_step(tmp_path, monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    project = write_project(tmp_path, ["norm-mlp"], num_hidden_layers=1)
    results = bench_on_cpu(project, only=["decode"], peers=["compile-model"])
    assert failures(results) == {}
    assert names(results.cases[0]) == ["stock", "kernel", "torch.compile", "kernel, compiled"]
    assert counter.frame_count == 2


def test_a_decode_step_can_be_replayed_past_the_end_of_its_cache(tmp_path):
    sliding = {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 1}
    project = write_project(tmp_path, **sliding)
    models = load_contenders(
        project_model(project), open_package(tmp_path), Cpu.device, with_liger=False
    )
    assert models.stock.lm_head.weight.data_ptr() == models.kernel.lm_head.weight.data_ptr()
    with torch.no_grad():
        step = workloads.decode_step(models.kernel, 1, 5)
        first = step()
        assert all(torch.equal(step(), first) for _ in range(12))


def test_a_batch_that_lacks_memory_is_halved(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads, "SHORTEST_BATCH", 1)
    limit = "if hidden_states.numel() > 6 * 64:\n            raise torch.OutOfMemoryError\n        "
    edit = ("gate, up = ", limit + "gate, up = ")
    results = bench_on_cpu(write_project(tmp_path, edit=edit), only=["train"])
    assert results.ok
    assert [case.title for case in results.cases] == ["train 1x6"]


def test_a_liger_that_cannot_patch_the_model_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "liger_installed", lambda: True)
    monkeypatch.setattr(
        "kernelgen.benchmark.contenders.apply_liger", lambda model: Liger(model, failure="too old")
    )
    results = bench_on_cpu(write_project(tmp_path, ["rmsnorm"]), only=["prefill"], peers=["liger"])
    ((where, why),) = failures(results).items()
    assert (where, results.ok) == (("prefill 2x12", "Liger"), True)
    assert "too old" in why


def test_ligers_global_patches_are_on_only_while_it_runs(tmp_path, monkeypatch):
    stock_rope = modeling_qwen3.apply_rotary_pos_emb

    def no_rope(q, k, cos, sin):
        return q, k

    def apply(model):
        patch = partial(setattr, modeling_qwen3, "apply_rotary_pos_emb", no_rope)
        return Liger(model, take_back_patches(patch))

    monkeypatch.setattr(run, "liger_installed", lambda: True)
    monkeypatch.setattr("kernelgen.benchmark.contenders.apply_liger", apply)
    project = write_project(tmp_path, ["rope"])
    results = bench_on_cpu(project, shapes=["70"], only=["prefill"], peers=["liger"])
    assert list(failures(results)) == [("Rope 280x16", "Liger"), ("prefill 2x12", "Liger")]
    assert results.ok
    assert modeling_qwen3.apply_rotary_pos_emb is stock_rope


def test_shares_count_a_module_inside_another_once(tmp_path):
    class Counting(Cpu):
        """A clock that moves on by one at each mark."""

        mark = staticmethod(partial(next, iter(range(10_000))))

    paths = {"mlp": ["model.layers.*.mlp", "model.layers.*.mlp.up_proj"], "none": []}
    paths["norm"] = ["model.norm"]
    shares = time_shares(project_model(write_project(tmp_path)), paths, gpu=Counting())
    assert shares == {"mlp": (2 / 7, 2 / 7), "none": (0, 0), "norm": (1 / 7, 1 / 7)}


def test_example_inputs_are_used_and_named(tmp_path):
    save_file({"past_values": torch.randn(2, 32, 1)}, tmp_path / "series.safetensors")
    source = with_examples(resolve_model("patchtst"), tmp_path / "series.safetensors")
    shares = time_shares(source, {"layers": ["encoder.layers.*"]}, gpu=Cpu())
    assert 0 < shares["layers"][1] < 1

    weights = random_weights(source, Cpu.device)
    models = Contenders(*(load_stock(source, weights, Cpu.device) for _ in range(2)), None)
    case = workloads.time_workload(Workload("prefill"), Cpu(), models, ())
    assert (case.title, case.work, case.unit) == ("prefill example inputs", 1, "calls/s")
