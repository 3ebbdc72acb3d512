"""Model folders that bring their own code."""

import inspect
import json
import re

from transformers import Qwen3Config, Qwen3Model

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 2,
    "vocab_size": 256,
}

SUBCLASSES = """
import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaDecoderLayer, LlamaMLP

class HomeConfig(LlamaConfig):
    model_type = "home"

class HomeAttention(LlamaAttention):
    pass

class HomeMLP(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.up_proj(x)) * self.gate_proj(x))

class HomeDecoderLayer(LlamaDecoderLayer):
    def __init__(self, config, index):
        super(HomeDecoderLayer, self).__init__(config, index)
        self.self_attn, self.mlp = HomeAttention(config, index), HomeMLP(config)

LAYERS = {"usual": HomeDecoderLayer}

class HomeModel(LlamaModel):
    config_class = HomeConfig

    def __init__(self, config):
        super().__init__(config)
        count = config.num_hidden_layers
        self.layers = nn.ModuleList(LAYERS["usual"](config, i) for i in range(count))
        self.post_init()

class HomeForCausalLM(LlamaForCausalLM):
    config_class = HomeConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = HomeModel(config)
        self.post_init()
"""

# As older repos write it: its own attention, tuples, a parallel branch, and a loss by hand.
UNUSUAL = """
import math

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

DAMPING = 0.7

def damped(x):
    return DAMPING * torch.tanh(x)

class HomeConfig(PreTrainedConfig):
    model_type = "home"

class Attention(nn.Module):
    def __init__(self, config):
        super(Attention, self).__init__()
        self.qkv = nn.Linear(config.hidden_size, 3 * config.hidden_size)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        return (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1) @ v, None

class Feed(nn.Module):
    def __init__(self, config):
        super(Feed, self).__init__()
        self.up = nn.Linear(config.hidden_size, config.intermediate_size)
        self.down = nn.Linear(config.intermediate_size, config.hidden_size)

    def forward(self, x):
        return self.down(nn.functional.gelu(self.up(x)))

class Block(nn.Module):
    def __init__(self, config):
        super(Block, self).__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(config.hidden_size), nn.LayerNorm(config.hidden_size)
        self.attention, self.feed = Attention(config), Feed(config)

    def forward(self, x):
        attended = self.attention(self.ln_1(x))[0]
        mixed = x + self.feed(self.ln_2(x))
        return (mixed + damped(attended) * DAMPING,)

class HomeModel(PreTrainedModel):
    config_class = HomeConfig

    def __init__(self, config):
        super(HomeModel, self).__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.post_init()

    def forward(self, input_ids, **kwargs):
        x = self.embed_tokens(input_ids)
        for block in self.blocks:
            (x,) = block(x)
        return BaseModelOutput(x)

class HomeForCausalLM(PreTrainedModel):
    config_class, base_model_prefix = HomeConfig, "model"

    def __init__(self, config):
        super().__init__(config)
        self.model = HomeModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, labels=None, **kwargs):
        logits, loss = self.lm_head(self.model(input_ids)[0]).float(), None
        if labels is not None:
            shifted = logits[..., :-1, :].contiguous().view(-1, self.config.vocab_size)
            loss = nn.CrossEntropyLoss()(shifted, labels[..., 1:].contiguous().view(-1))
        return CausalLMOutput(loss, logits)
"""


def standalone(*edits):
    """Qwen3's installed files, under names of their own, with each (old, new) edit made once."""
    files = {}
    for stem, cls in (("configuration", Qwen3Config), ("modeling", Qwen3Model)):
        text = inspect.getsource(inspect.getmodule(cls)).replace("from ...", "from transformers.")
        text = re.sub(r"(?m)^ *@auto_docstring.*\n", "", text)
        files[f"{stem}_home.py"] = text.replace("Qwen3", "Home").replace("qwen3", "home")
    for old, new in edits:
        assert old in files["modeling_home.py"]
        files["modeling_home.py"] = files["modeling_home.py"].replace(old, new, 1)
    return files


def write_model(folder, files):
    folder.mkdir(exist_ok=True)
    config_file = "configuration" if "configuration_home.py" in files else "modeling"
    classes = {
        "AutoConfig": f"{config_file}_home.HomeConfig",
        "AutoModel": "modeling_home.HomeModel",
        "AutoModelForCausalLM": "modeling_home.HomeForCausalLM",
    }
    config = {"model_type": "home", "architectures": ["HomeForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config | SIZES))
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder
