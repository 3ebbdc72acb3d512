"""Small checkpoints with every parameter random, and the packages that are written for them."""

from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from kernels import Mode
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.utils import kernel_config

import kernelgen
from kernelgen.compat.triton import intercepting_launches
from kernelgen.core.card import find_snippet, with_repo
from kernelgen.loading.package import open_package
from kernelgen.loading.patching import load_with_kernels
from kernelgen.scaffold.destination import ProjectOptions, find_destination
from kernelgen.scaffold.draft import start_draft
from kernelgen.workflows.optimize import choose_kernels

EXAMPLES = Path(__file__).parents[2] / "examples"
NORM_AND_MLP = ["RMSNorm:*.post_attention_layernorm", "MLP:*.mlp"]
TOKENS = torch.randint(3, 384, (2, 4), generator=torch.Generator().manual_seed(0))

_SIZES = {
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}


def write_checkpoint(folder, model_type, **changes):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES | changes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.save_pretrained(folder)
    return folder


def tiny_tokenizer():
    """Its words are `t0` to `t383`."""
    words = Tokenizer(models.WordLevel({f"t{n}": n for n in range(_SIZES["vocab_size"])}, "t2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "t0", "eos_token": "t1", "padding_side": "left"}
    return PreTrainedTokenizerFast(tokenizer_object=words, split_special_tokens=True, **special)


@dataclass(frozen=True)
class Case:
    checkpoint: Path
    project: Path

    def stock(self, checkpoint=None, **options):
        folder = checkpoint or self.checkpoint
        return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False, **options)

    def with_kernels(self, **options):
        """As the stock `KernelConfig` loads it, which itself refuses a CPU."""
        model_class = type(self.stock())
        package = open_package(self.project)
        return load_with_kernels(
            model_class, self.checkpoint, package, mode=Mode.INFERENCE, **options
        )

    def from_pretrained(self, **options):
        return kernelgen.from_pretrained(self.checkpoint, self.project, **options)


def write_default_package(checkpoint, out, train=False, formats=()):
    """What `optimize` writes, without its minute of checks."""
    empty = start_draft(find_destination(out, out.name, ProjectOptions(checkpoint)))
    draft, _ = choose_kernels(empty, train=train, timed=False, formats=formats)
    kernelgen.build(draft.write().root)
    return Case(checkpoint, out)


def write_case(name, root):
    if name in ("layer", "trains"):
        checkpoint = write_checkpoint(root / "model", "qwen3")
        return write_default_package(checkpoint, root / name, train=name == "trains")
    where = {"model": root / "model", "out": root / name}
    if name == "biased":  # and with an MLP that two ranks can't share evenly
        biases = {"mlp_bias": True, "attention_bias": True, "intermediate_size": 45}
        write_checkpoint(where["model"], "llama", **biases)
        kernelgen.new("attention", **where)
    else:
        write_checkpoint(where["model"], "qwen3")
    if name == "replaced":
        for recipe in ("attention", "gated-mlp", "rmsnorm"):
            kernelgen.new(recipe, **where)
    elif name == "chain":
        kernelgen.fuse(["RMSNorm:*.input_layernorm", "Attention:*.self_attn"], **where)
    else:
        kernelgen.fuse(NORM_AND_MLP, keep_projections=name == "kept", **where)
    kernelgen.build(where["out"])
    return Case(where["model"], where["out"])


def card_config(monkeypatch, case):
    """The `KernelConfig` of the card's own snippet. The CPU stands in for a GPU."""
    devices = [*kernel_config.KERNELS_SUPPORTED_DEVICE_TYPES, "cpu"]
    monkeypatch.setattr(kernel_config, "KERNELS_SUPPORTED_DEVICE_TYPES", devices)
    repo, scope = f"tests/{case.project.parent.name}-{case.project.name}", {}
    monkeypatch.setenv("LOCAL_KERNELS", f"{repo}={case.project}", prepend=":")
    snippet = find_snippet(with_repo((case.project / "CARD.md").read_text(), repo, 1))
    exec(snippet.partition("model = ")[0], scope)
    return scope["kernel_config"]


@contextmanager
def launches():
    """The names of the kernels that Triton's interpreter runs in the block."""
    if torch.cuda.is_available():
        pytest.skip("for the interpreter")
    names = []
    with intercepting_launches(lambda kernel, _, __, run: names.append(kernel.__name__) or run()):
        yield names


@torch.no_grad()
def logits(model, tokens=TOKENS):
    return model.eval()(tokens.to(model.device)).logits.cpu()


def assert_close(got, expected):
    """Another order of summing moves these models' results by 1e-6, and a fault by over 1e-2."""
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
