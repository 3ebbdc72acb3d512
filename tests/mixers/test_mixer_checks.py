"""What `check` and `scan` say of a mixer."""

import pytest
from faults import edited
from hybrids import config_file
from mutants import kernels_of, mutant

import kernelgen
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft
from kernelgen.workflows.optimize import choose_kernels

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("mixers")]

WIDE_HEADS = {"hidden_size": 512, "head_dim": 256, "linear_key_head_dim": 128}
STORE = "tl.store(state_ptr, state, mask=mask)"


@pytest.mark.parametrize(
    ("kind", "sizes", "file", "too_few"),
    [
        (
            "qwen3_5_text",
            WIDE_HEADS,
            "delta_kernel.py",
            "(i[:, None] < 64)",
        ),
        ("bamba", {"mamba_d_state": 128}, "mamba2_kernel.py", "(j[None, :] < 64)"),
    ],
)
def test_a_state_that_is_wrong_only_at_its_true_size_is_caught(
    tmp_path, kind, sizes, file, too_few
):
    model = config_file(tmp_path, kind, **sizes)
    right = kernelgen.new("decoder-layer", model=model, out=tmp_path / "right").root
    (result,) = kernelgen.check(right, only=["sizes"]).checks
    assert result.status == "passed" and "the cache's states, 3 steps later" in result.detail

    fault = f"mixer/{file}", STORE, STORE.replace("=mask", f"=mask & {too_few}")
    wrong = edited(right, tmp_path / "wrong", [fault])
    small, true = kernelgen.check(wrong, only=["decode", "sizes"]).checks
    assert (small.status, true.status) == ("passed", "failed")
    assert "3 steps after 5 cached tokens" in true.detail


def test_a_fault_that_no_logit_shows_is_caught_in_the_state(hybrid, tmp_path):
    """The window's oldest input is never convolved again, but it is a part of the cache."""
    oldest = "mixer/window_kernel.py", "inputs[tap], mask=", "inputs[tap] * (tap > 0), mask="
    wrong = edited(hybrid("qwen3_5_text")[1], tmp_path, [oldest])
    (result,) = kernelgen.check(wrong, only=["sizes"]).checks
    assert result.status == "failed" and "conv_states in layer 0" in result.detail


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "bamba", "lfm2"])
def test_no_mutant_of_a_mixers_kernel_survives(hybrid, kind, tmp_path):
    _, project = hybrid(kind)
    kernels = [kernel for kernel in kernels_of(project) if "mixer" in kernel.file]
    assert kernels
    for kernel in kernels:
        (result,) = kernelgen.check(
            mutant(project, kernel, tmp_path / kernel.name), only=["coverage"]
        ).checks
        assert result.status == "failed" and "CompilationError" not in result.detail, kernel


def test_optimize_gives_nemotron_one_layer_and_a_shallow_twin(tmp_path):
    options = ProjectOptions(config_file(tmp_path, "nemotron_h"))
    empty = start_draft(find_destination(tmp_path / "project", "nemotron", options))
    layer, *others = choose_kernels(empty, train=False, timed=False)[0].kernels
    assert (layer.recipe.name, layer.hosted.recipe.name) == ("decoder-layer", "moe-experts")
    assert not any("Gated" in other.use.key for other in others)
    assert len(empty.facts.twin.model.model.layers) == 3


def test_scan_says_which_mixer_is_called_as_it_is():
    mixer = next(f for f in kernelgen.scan("mamba").findings if f.target == "MambaMixer")
    assert "decoder-layer calls this mixer as it is, since its recurrence is" in mixer.reason


def test_the_tutorials_kernel_keeps_its_names_beside_a_fused_mixer(tmp_path):
    where = {"model": config_file(tmp_path, "qwen3_next"), "out": tmp_path / "both"}
    kernelgen.new("gated-norm", replaces="Qwen3NextRMSNormGated", **where)
    root = kernelgen.new("decoder-layer", **where).root
    assert {path.parent.name for path in root.glob("torch-ext/*/*/reference.py")} >= {
        "gated_norm",
        "mixer",
    }
