"""The random weights leave rounding well inside the limit that a whole model is held to."""

import json

import pytest
import torch
from bench_support import CONFIG

from kernelgen.benchmark.contenders import load_stock, random_weights
from kernelgen.compare.tolerance import BFLOAT16_MODEL_LIMIT, rms_error
from kernelgen.model import resolve_model

HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "gemma3_text", "query_pre_attn_scalar": 16},  # scales by `1 + weight`
        {"model_type": "qwen3_5_text", **HEADS},
    ],
)
@torch.no_grad()
def test_a_deep_model_in_bfloat16_stays_near_float32(changes, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes | {"num_hidden_layers": 24}))
    source, cpu = resolve_model(tmp_path / "config.json"), torch.device("cpu")
    model, ids = load_stock(source, random_weights(source, cpu), cpu), torch.arange(40)[None]
    rounded = model(ids).logits
    assert rms_error(rounded, model.float()(ids).logits) < BFLOAT16_MODEL_LIMIT / 2
