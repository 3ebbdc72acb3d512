"""The decoder layer and the loss, for a model that brings its own code."""

import pickle
import sys

import pytest
import torch
from kernels import Mode, get_local_kernel
from own_models import SUBCLASSES, UNUSUAL, standalone, write_model
from transformers import AutoModel, AutoModelForCausalLM

import kernelgen
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import LocalKernelConfig
from kernelgen.model import build_twin, resolve_model
from kernelgen.plan.facts import Facts
from kernelgen.plan.graphing import generated, in_small_rooms, not_replayed
from kernelgen.plan.probing import NoMatch
from kernelgen.recipes.decoder.match import match_layer

pytestmark = pytest.mark.usefixtures("own_code_cache")

TOKENS = torch.arange(3, 15).view(2, 6)
TRUSTED = {"trust_remote_code": True}


def source_of(folder, files):
    return resolve_model(write_model(folder, files), **TRUSTED)


def checkpoint_of(folder, files):
    model = build_twin(source_of(folder, files)).model
    model.save_pretrained(folder)
    return folder


def load(checkpoint, project=None, auto_class=AutoModelForCausalLM):
    """As the card's snippet does, but for a package on a CPU."""
    config = project and LocalKernelConfig(open_package(project), Mode.FALLBACK)
    kernels = {"use_kernels": True, "kernel_config": config} if project else {}
    return auto_class.from_pretrained(checkpoint, **TRUSTED, **kernels)


def fused_layers(model):
    return [module for module in model.modules() if hasattr(module, "run_home_attention")]


def assert_trains_alike(model, stock):
    outputs = [each.train()(TOKENS, labels=TOKENS) for each in (model, stock)]
    for output in outputs:
        output.loss.backward()
    torch.testing.assert_close(outputs[0].loss, outputs[1].loss)
    torch.testing.assert_close(
        *({name: p.grad for name, p in each.named_parameters()} for each in (model, stock))
    )


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return checkpoint_of(tmp_path_factory.mktemp("home"), standalone())


@pytest.fixture(scope="module")
def project(home, tmp_path_factory):
    out = tmp_path_factory.mktemp("kernels") / "home-kernels"
    for recipe in ("decoder-layer", "fused-loss", "rmsnorm"):  # the last renames weights
        kernelgen.new(recipe, model=home, out=out, **TRUSTED)
    return out


@pytest.mark.thorough
def test_a_standalone_model_trains_and_saves_as_stock(home, project, tmp_path):
    model, stock = load(home, project), load(home)
    assert len(fused_layers(model)) == 2
    assert isinstance(model.model.layers[0], type(stock.model.layers[0]))
    assert type(pickle.loads(pickle.dumps(model.model.layers[0]))) is type(model.model.layers[0])
    found, wanted = (each(TOKENS, output_hidden_states=True) for each in (model, stock))
    torch.testing.assert_close(found.hidden_states, wanted.hidden_states)

    calls = []
    model.fused_loss.register_forward_hook(lambda *_: calls.append("loss"))
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(*(m.train()(TOKENS, labels=TOKENS).loss for m in (model, stock)))
    assert calls == ["loss"]

    model.save_pretrained(tmp_path)
    torch.testing.assert_close(load(tmp_path).state_dict(), stock.state_dict())
    assert len(fused_layers(load(tmp_path, project, AutoModel))) == 2


@pytest.mark.thorough
def test_it_generates_from_a_graph(home, project):
    model, inputs = load(home, project), {"input_ids": TOKENS}
    generation = sys.modules[type(model.decode_graph).__module__]
    with in_small_rooms(generation, "cpu"):
        found = generated(model, inputs)
    assert not_replayed(model) is None
    torch.testing.assert_close(found, generated(load(home), inputs), atol=1e-4, rtol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "edit",
    [
        ("return self.weight * hidden_states", "return (1 + self.weight) * hidden_states"),
        ("torch.cat((-x2, x1)", "torch.cat((x2, -x1)"),
        ("* self.up_proj(x)", "+ self.up_proj(x)"),
    ],
    ids=["norm", "helper", "mlp"],
)
def test_other_code_under_the_same_names_runs_as_it_is(edit, project, tmp_path, recwarn):
    changed = checkpoint_of(tmp_path, standalone(edit))
    get_local_kernel(open_package(project).root)._support.runtime._warned.clear()
    model, stock = load(changed, project), load(changed)
    assert any("modeling_home.py differs" in str(warning.message) for warning in recwarn)
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]
    assert_trains_alike(model, stock)


@pytest.mark.thorough
def test_comments_and_line_ends_are_no_change(project, tmp_path):
    files = standalone(("Rotates half", "Turns half"), ("# Self Attention", "# Attention"))
    files = {name: text.replace("\n", "\r\n") for name, text in files.items()}
    assert len(fused_layers(load(checkpoint_of(tmp_path, files), project))) == 2


@pytest.mark.thorough
@pytest.mark.parametrize(
    "code",
    [pytest.param(SUBCLASSES, marks=pytest.mark.slow), UNUSUAL],
    ids=["subclasses", "unusual"],
)
def test_other_styles_get_the_layer_and_the_loss(code, tmp_path):
    folder = checkpoint_of(tmp_path / "model", {"modeling_home.py": code})
    for recipe in ("decoder-layer", "fused-loss"):
        kernelgen.new(recipe, model=folder, out=tmp_path / "kernels", **TRUSTED)
    model = load(folder, tmp_path / "kernels")
    assert {type(m).kernel_layer_name for m in model.modules() if "stock" in vars(m)} == {
        "FusedLayer"
    }
    calls = []
    model.fused_loss.register_forward_hook(lambda *_: calls.append("loss"))
    assert_trains_alike(model, load(folder))
    assert calls == ["loss"]


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (
            "        attended =",
            "        global STEPS\n        STEPS = 1\n        attended =",
            "STEPS",
        ),
        ("        attended =", "        import os\n        attended =", "os"),
        ("x):\n        attended", "x, gain=DAMPING):\n        attended", "DAMPING"),
        ("damped", "normalize", "normalize"),
        ("DAMPING = 0.7", "DAMPING = 0.7\nfrom copy import copy as damped\ndef _", "damped"),
    ],
)
def test_a_layer_that_a_copy_would_change_is_refused(old, new, reason, tmp_path):
    code = UNUSUAL.replace(old, new).replace("def _\n\ndef damped", "def unused")
    facts = Facts(source_of(tmp_path, {"modeling_home.py": code}))
    with pytest.raises(NoMatch, match=f"`{reason}`"):
        match_layer(facts, facts.find_class("Block"))
