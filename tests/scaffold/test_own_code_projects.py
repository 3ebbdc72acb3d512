"""What a project for a model's own code says, and its `kernelize`."""

import pytest
import torch
from own_models import SUBCLASSES, write_model
from transformers import AutoConfig, AutoModelForCausalLM

import kernelgen
from kernelgen.core.card import find_snippet
from kernelgen.core.project import open_project

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("own_code_cache")]

TOKENS = torch.arange(3, 15).view(2, 6)
# Transformers has this type too, so nothing else would stop a command that lacks the flag.
CODE = SUBCLASSES.replace('"home"', '"llama"')


def built(folder, code):
    write_model(folder, {"modeling_home.py": code})
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return AutoModelForCausalLM.from_config(config, trust_remote_code=True)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("home"), {"modeling_home.py": CODE})
    out = tmp_path_factory.mktemp("kernels") / "layer"
    return kernelgen.new("decoder-layer", model=folder, out=out, trust_remote_code=True).root


def test_the_card_and_the_commands_carry_the_flag(project):
    found = open_project(project)
    assert "    trust_remote_code=True," in find_snippet(found.card.read_text())
    assert found.model_options == ("--model", "MODEL_FOLDER", "--trust-remote-code")
    with pytest.raises(kernelgen.UsageError, match="pass --trust-remote-code"):
        kernelgen.update(project)
    with pytest.raises(kernelgen.UsageError, match="No op of this project"):
        kernelgen.derive(project)  # and not that it is out of date


def test_kernelize_takes_only_the_code_that_it_was_written_for(project, tmp_path):
    model = built(tmp_path / "same", CODE)
    wanted = model(TOKENS).logits
    kernelgen.kernelize(model, kernel=project)
    assert all(layer.kernel_layer_name == "FusedLayer" for layer in model.model.layers)
    torch.testing.assert_close(model(TOKENS).logits, wanted)

    other = built(tmp_path / "other", CODE.replace(") * self.gate", ") + self.gate"))
    classes = [*map(type, other.modules())]
    with pytest.warns(UserWarning, match="modeling_home.py differs"):
        kernelgen.kernelize(other, kernel=project)
    assert [*map(type, other.modules())] == classes
