"""Nothing but a wrong kernel takes a whole model near the limit that it is held to."""

import json

import pytest
import torch
from bench_support import CONFIG

from kernelgen.benchmark.contenders import load_stock, random_weights
from kernelgen.benchmark.workloads import decode_step
from kernelgen.compare.tolerance import BFLOAT16_MODEL_LIMIT, rms_error
from kernelgen.model import resolve_model

HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}


def stock(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    source, cpu = resolve_model(folder / "config.json"), torch.device("cpu")
    return load_stock(source, random_weights(source, cpu), cpu)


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
    model, ids = stock(tmp_path, **changes, num_hidden_layers=24), torch.arange(40)[None]
    rounded = model(ids).logits
    assert rms_error(rounded, model.float()(ids).logits) < BFLOAT16_MODEL_LIMIT / 2


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "qwen3_5_text", "num_hidden_layers": 4, **HEADS},
        {"model_type": "lfm2", "num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    ],
)
@torch.no_grad()
def test_a_hybrid_models_decode_step_is_the_same_each_time(changes, tmp_path):
    step = decode_step(stock(tmp_path, **changes), 2, 5)
    first = step()
    assert all(torch.equal(step(), first) for _ in range(3))
