"""A package meets a sibling model, or a Transformers, that it wasn't written for."""

import functools
import importlib.util
import shutil
import sys
import types
import warnings

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, conversion_mapping, core_model_loading
from transformers.models.olmo import modeling_olmo
from transformers.monkey_patching import apply_patches

import kernelgen
from kernelgen.loading.patching import isolated
from kernelgen.templates.package._support.stock_code import fingerprint

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 64}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(model_type, *kernel):
        root = tmp_path_factory.mktemp(model_type)
        config(model_type).save_pretrained(root / "model")
        where = {"model": root / "model", "out": root / "kernel"}
        made = kernelgen.fuse(kernel, **where) if kernel[1:] else kernelgen.new(*kernel, **where)
        return made.root

    return write


def config(model_type, **changes):
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return AutoConfig.for_model(model_type, **SIZES | tokens | changes)


@pytest.fixture
def import_layers(monkeypatch, request):
    """Imports a project's sources afresh, as its own tests do."""
    name = f"fresh_{abs(hash(request.node.nodeid))}"

    def load(project):
        (init,) = project.glob("torch-ext/*/__init__.py")
        spec = importlib.util.spec_from_file_location(name, init)
        package, ops = importlib.util.module_from_spec(spec), types.ModuleType("_ops")
        ops.add_op_namespace_prefix = f"{name}::{{}}".format
        monkeypatch.setitem(sys.modules, name, package)
        monkeypatch.setitem(sys.modules, f"{name}._ops", ops)
        spec.loader.exec_module(package)
        return package.layers

    with isolated():
        yield load


def test_another_branch_of_attention_is_refused_by_name(written, import_layers):
    layout = import_layers(written("olmo", "attention")).FusedAttentionLayout
    with apply_patches({"OlmoAttention": layout}), torch.device("meta"):
        other_sizes = config("olmo", hidden_size=96, num_attention_heads=6, num_hidden_layers=5)
        assert "qkv_proj" in str(modeling_olmo.OlmoForCausalLM(other_sizes))
        with pytest.raises(ValueError, match=r"config\.clip_qkv=None, and this one has 8\.0"):
            modeling_olmo.OlmoForCausalLM(config("olmo", clip_qkv=8.0))


@pytest.mark.thorough
def test_other_wiring_around_a_fusion_is_refused_by_name(written, tmp_path):
    project = written("bloom", "post_attention_layernorm", "mlp")
    for value in (False, True):
        sibling = config("bloom", apply_residual_connection_post_layernorm=value)
        AutoModelForCausalLM.from_config(sibling).save_pretrained(tmp_path / str(value))
    assert "MLPLayout" in str(kernelgen.from_pretrained(tmp_path / "False", project))
    with pytest.raises(
        kernelgen.KernelgenError, match="apply_residual_connection_post_layernorm=False"
    ):
        kernelgen.from_pretrained(tmp_path / "True", project)


def test_a_name_that_transformers_lacks_is_an_error_when_the_layout_is_built(
    written, import_layers, monkeypatch
):
    project, name = written("olmo", "attention"), "OlmoAttention"
    monkeypatch.delattr(modeling_olmo, name)
    layers = import_layers(project)
    with pytest.raises(ImportError, match=rf"tested with Transformers 5\.27.*'{name}'"):
        layers.FusedAttentionLayout(config("olmo"), 0)


def test_a_layout_never_builds_without_its_rules(rmsnorm_project, import_layers, monkeypatch):
    monkeypatch.delattr(core_model_loading, "WeightRenaming")
    layers = import_layers(rmsnorm_project)
    with pytest.raises(ImportError, match="WeightRenaming"):
        layers.CustomRMSNormLayout(8)


@pytest.mark.parametrize(
    "name", ["register_checkpoint_conversion_mapping", "get_model_conversion_mapping"]
)
def test_a_name_that_the_support_code_lacks_is_explained_too(
    written, import_layers, monkeypatch, name
):
    layout = import_layers(written("olmo", "attention")).FusedAttentionLayout
    with monkeypatch.context() as patch, apply_patches({"OlmoAttention": layout}):
        patch.delattr(conversion_mapping, name)
        with pytest.raises(ImportError, match=rf"tested with Transformers 5\.27.*'{name}'"):
            modeling_olmo.OlmoForCausalLM(config("olmo"))


def test_without_transformers_a_package_imports_and_runs(rmsnorm_project, import_layers):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "transformers"]:
            patch.setitem(sys.modules, name, None)
        layout = import_layers(rmsnorm_project).CustomRMSNormLayout(2)
    assert layout(torch.tensor([3.0, -3.0])).tolist() == pytest.approx([1, -1])


def test_a_forward_that_transformers_has_changed_runs_with_one_warning(written, tmp_path):
    project = shutil.copytree(written("olmo", "attention"), tmp_path / "project")
    (layers,) = project.glob("torch-ext/*/layers.py")
    source, copied = layers.read_text(), fingerprint(modeling_olmo.OlmoAttention.forward)
    assert f'copied="{copied}"' in source and "scaling=self.scaling" in source
    layers.write_text(source.replace(copied, "older").replace("=self.scaling", "=9.0"))
    AutoModelForCausalLM.from_config(config("olmo")).save_pretrained(tmp_path / "model")
    tokens = torch.tensor([[5, 6, 7]])
    with warnings.catch_warnings(record=True, action="always") as caught:
        ours, theirs = (
            kernelgen.from_pretrained(tmp_path / "model", project, use_kernels=use)(tokens).logits
            for use in (True, False)
        )
    torch.testing.assert_close(ours, theirs)
    assert ["forward has changed" in str(w.message) for w in caught] == [True]


def test_a_fingerprint_follows_the_code_and_not_its_looks():
    class Plain:
        def forward(self, x):
            if x:
                x += 1
            return x

    class Annotated:
        def forward(self, x: int) -> int:
            """A docstring."""
            if x:  # and a comment
                x += 1
            return x

    class Indented:
        def forward(self, x):
            if x:
                x += 1
                return x

    # Packages on the Hub hold these hashes, so they can't change with Python's version or ours.
    assert fingerprint(Plain.forward) == fingerprint(Annotated.forward) == "84b25bb1f6d5"
    assert fingerprint(Indented.forward) != fingerprint(Plain.forward)
