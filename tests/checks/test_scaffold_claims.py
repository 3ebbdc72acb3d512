"""A scaffold claims only what was proved, and says when it is slower than stock."""

import pytest
import torch
from torch.profiler import profile

import kernelgen
from kernelgen.core.errors import Refused
from kernelgen.model import build_twin, resolve_model

pytestmark = pytest.mark.thorough


def test_a_loop_over_experts_gets_no_compile_flag_and_a_warning(experts_project, tmp_path, caplog):
    where = {"model": experts_project.parent / "moe.json", "out": tmp_path / "mine"}
    project = kernelgen.new("mine", replaces="Qwen3MoeExperts", **where).root
    assert "slower than stock" in caplog.text
    assert "can_torch_compile = False" in (project / "torch-ext/mine/layers.py").read_text()


@pytest.mark.parametrize("chosen", ["eager", "batched_mm"])
def test_a_scaffold_keeps_the_chosen_implementation_of_experts(experts_project, tmp_path, chosen):
    twin = build_twin(resolve_model(experts_project.parent / "moe.json"))
    twin.model.save_pretrained(tmp_path)
    model = kernelgen.from_pretrained(tmp_path, experts_project, experts_implementation=chosen)
    with torch.no_grad(), profile() as run:
        model(**twin.inputs())
    loops = any(event.name == "aten::nonzero" for event in run.events())
    assert loops == (chosen == "eager")


def test_code_that_compiles_for_one_length_only_gets_no_compile_flag(tmp_path):
    """Moonshine's decoder hands `q_len > 1` to sdpa, which can't take it once it is symbolic."""
    for layer, flag in (("MoonshineDecoderLayer", False), ("MoonshineEncoderLayer", True)):
        where = {"model": "moonshine", "out": tmp_path / layer}
        root = kernelgen.new("decoder-layer", replaces=layer, **where).root
        (layers,) = root.glob("torch-ext/*/layers.py")
        assert f"can_torch_compile = {flag}" in layers.read_text()


def test_a_rotary_function_that_is_registered_but_never_called_is_refused(tmp_path):
    with pytest.raises(Refused, match="never calls it"):
        kernelgen.new("rope", model="nemotron_h", out=tmp_path)
