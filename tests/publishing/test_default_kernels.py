"""A hybrid model keeps the Hub kernels that `use_kernels=True` gives it."""

import inspect
import re
from dataclasses import replace

import pytest
import torch
from kernels import use_kernel_mapping
from tiny_package import release_of, send
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations.hub_kernels import get_kernel_mapping_transformers
from transformers.models.qwen3_5 import modeling_qwen3_5 as stock
from transformers.utils.kernel_config import KERNELS_SUPPORTED_DEVICE_TYPES

import kernelgen
from kernelgen.checks.runner import check_here
from kernelgen.core.project import open_project
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import isolated
from kernelgen.model import build_skeleton, resolve_model
from kernelgen.model.hub_defaults import default_repos
from kernelgen.publishing.release import build_release

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 128, "head_dim": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
CONVOLUTION = """nn.functional.silu(nn.functional.conv1d(
    nn.functional.pad(hidden_states, (3, 0)), weight[:, None], groups=len(weight)))"""
# Stand-ins for the real kernels. Their maths is not the stock code's, so the logits show who ran.
STAND_INS = {
    ("fla", 3): {
        "chunk_gated_delta_rule": (stock.torch_chunk_gated_delta_rule, "value + key, None"),
        "recurrent_gated_delta_rule": (stock.torch_recurrent_gated_delta_rule, "value, None"),
        "FusedRMSNormGated": (stock.Qwen3_5RMSNormGated, "hidden_states * gate"),
    },
    ("mamba-ssm", 7): {  # the layer's own convolution takes the place of these two
        "causal_conv1d_fn": (stock.causal_conv1d_fn, CONVOLUTION),
        "causal_conv1d_update": (stock.causal_conv1d_update, "hidden_states"),
    },
    ("activation", 2): {"Silu": (torch.nn.SiLU, "nn.functional.silu(input)")},
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    kinds = ["linear_attention", "full_attention"]
    config = AutoConfig.for_model("qwen3_5_text", layer_types=kinds, **SIZES, **HEADS, **LINEAR)
    model, folder = AutoModelForCausalLM.from_config(config), tmp_path_factory.mktemp("hybrid")
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def project(checkpoint, tmp_path_factory):
    """The layer's kernel has a forward of its own, which must still reach the mixer's kernels."""
    root = tmp_path_factory.mktemp("p") / "norm"
    for recipe in ("rmsnorm", "decoder-layer"):
        kernelgen.new(recipe, model=checkpoint, out=root)
    return open_project(root)


@pytest.fixture
def defaults_on_any_device(monkeypatch):
    """Stock Transformers has kernels for GPUs only."""
    devices = [*KERNELS_SUPPORTED_DEVICE_TYPES, "cpu"]
    monkeypatch.setattr("transformers.utils.kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES", devices)
    for entry in get_kernel_mapping_transformers().values():
        if "cuda" in entry:
            monkeypatch.setitem(entry, "cpu", entry["cuda"])
    # Each load registers the defaults for the whole process.
    with use_kernel_mapping({}):
        yield


def serve_stand_ins(hub, folder):
    for (name, version), layers in STAND_INS.items():
        code = "from torch import nn\n"
        for layer, (original, result) in layers.items():
            forward = (original if inspect.isclass(original) else type(original)).forward
            bare = [
                p.replace(annotation=p.empty)
                for p in inspect.signature(forward).parameters.values()
            ]
            code += f"class {layer}(nn.Module):\n    can_torch_compile = True\n"
            code += f"    def forward{inspect.Signature(bare)}: return {result}\n"
        files = {"torch-ext/tiny/layers.py": code}
        release = release_of(folder / name, version=version, files=files)
        hub.put(f"kernels-community/{name}", f"v{version}", release.files)


def logits(model):
    """In `eval()` and in `train()`."""
    tokens = torch.arange(5, device=DEVICE)[None]
    return torch.stack(
        [model.train(mode)(tokens, use_cache=False).logits for mode in (False, True)]
    )


def run_snippet(snippet, checkpoint):
    snippet = re.sub(r'(?<=from_pretrained\()\s*"[^"]+"', lambda _: repr(checkpoint), snippet)
    names = {}
    with isolated():
        exec(snippet.replace('device_map="cuda"', f"device_map={DEVICE!r}"), names)
    return names["model"]


@pytest.mark.parametrize(
    ("model", "repos"), [("qwen3_next", "fla mamba-ssm"), ("bamba", "mamba-ssm"), ("llama", "")]
)
def test_which_defaults_matter(model, repos):
    expected = [f"kernels-community/{name}" for name in repos.split()]
    assert default_repos(build_skeleton(resolve_model(model)).model) == expected


@pytest.mark.thorough
@pytest.mark.usefixtures("defaults_on_any_device")
def test_the_defaults_run_beside_the_package(hub, said, project, checkpoint, tmp_path):
    load = {"device_map": DEVICE}
    plain = logits(AutoModelForCausalLM.from_pretrained(checkpoint, use_kernels=False, **load))
    unserved = kernelgen.from_pretrained(checkpoint, project.root, **load)
    torch.testing.assert_close(logits(unserved), plain, atol=1e-4, rtol=0)
    assert said.text.count("kernels-community/fla didn't load") == 1

    serve_stand_ins(hub, tmp_path)
    expected = logits(AutoModelForCausalLM.from_pretrained(checkpoint, use_kernels=True, **load))
    assert (expected - plain).abs().amax((1, 2, 3)).min() > 0.1
    snippet = send(build_release(project), "owner/norm").snippet
    published = run_snippet(snippet, checkpoint)
    for model in (published, kernelgen.from_pretrained(checkpoint, project.root, **load)):
        assert type(model.model.norm).__qualname__ == "CustomRMSNormLayout"
        torch.testing.assert_close(logits(model), expected, atol=1e-4, rtol=0)

    loaded = AutoModelForCausalLM.from_pretrained(checkpoint, use_kernels=True, **load)
    scan = loaded.model.layers[0].linear_attn._kernel_funcs["chunk_gated_delta_rule"]
    kernelgen.kernelize(loaded, kernel=project.root)
    assert scan(1, 2, 3, None, None) == (5, None)

    turned_off = run_snippet(snippet.replace("mapping=True", "mapping=False"), checkpoint)
    torch.testing.assert_close(logits(turned_off), plain, atol=1e-4, rtol=0)


@pytest.mark.thorough
def test_the_card_check_notices_defaults_that_are_turned_off(project, checkpoint):
    package, source = open_package(project.root), resolve_model(checkpoint)
    (kept,) = check_here(package, source, only=["card"])
    assert kept.status == "passed" and "keeps kernels-community/fla" in kept.detail
    card = package.card.replace("mapping=True", "mapping=False")
    (lost,) = check_here(replace(package, card=card), source, only=["card"])
    assert lost.status == "skipped" and "turns off kernels-community/fla" in lost.detail


@pytest.mark.thorough
def test_replacing_the_class_that_calls_them_gets_a_warning(said, checkpoint, tmp_path):
    replaces = {"replaces": "GatedDeltaNet", "blank": True}
    kernelgen.new("mixer", model=checkpoint, out=tmp_path / "mixer", dry_run=True, **replaces)
    assert "replacing that class turns those kernels off" in said.text
