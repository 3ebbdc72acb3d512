"""Configs in the shape of published checkpoints, where those differ from their type's defaults."""

import json

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}

CONFIGS = {
    "whisper": {},
    "bert": {"architectures": ["BertForMaskedLM"]},
    "qwen2_5_vl": {
        "text_config": {
            "hidden_size": 2048,
            "intermediate_size": 11008,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "rope_parameters": {"rope_theta": 1e6, "mrope_section": [16, 24, 24]},
        },
        "vision_config": {"hidden_size": 1280, "out_hidden_size": 2048},
    },
    "gpt_oss": {"num_hidden_layers": 24, "num_local_experts": 32},
    "deepseek_v3": {
        "max_position_embeddings": 163840,
        "rope_parameters": {**YARN, "rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0},
        "quantization_config": FP8,
    },
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},
    "llama4": {
        "vision_config": {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}
    },
}


def write_config(model_type, folder):
    path = folder / f"{model_type}.json"
    path.write_text(json.dumps({"model_type": model_type, **CONFIGS[model_type]}))
    return path
