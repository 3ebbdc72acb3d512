"""Completing a default config. Some leave out what only a checkpoint's config would say."""

from collections.abc import Callable
from typing import Any

from .fields import Values, is_count, parts
from .width import TOWER_OUTPUT

Fill = Callable[[Values], Any]

# Without these the model can't be built. Elsewhere None is a fine value for some of them.
TO_BUILD: dict[str, Fill] = {
    "num_key_value_heads": lambda part: part["num_attention_heads"],
    "head_dim": lambda part: part["hidden_size"] // part["num_attention_heads"],
    "layer_types": lambda part: ["full_attention"] * part["num_hidden_layers"],
    "n_routed_experts": lambda _: 8,
    "n_shared_experts": lambda _: 1,
    "indexer_n_heads": lambda part: part["num_attention_heads"],
    "indexer_kv_heads": lambda _: 1,
    "indexer_head_dim": lambda part: part["head_dim"],
    "indexer_budget": lambda _: 2048,
    "indexer_compress_ratio": lambda _: 4,
    "vocabulary_map": lambda _: {},
    "is_decoder": lambda _: True,
    "vocab_size": lambda _: 256,
    "mlp_layer_types": lambda part: ["dense"] * part["num_hidden_layers"],
}
# Without these it can be built, but never run.
TO_RUN: dict[str, Fill] = {
    "num_experts_per_tok": lambda part: 2 if is_count(part["n_routed_experts"]) else None,
    "attn_layer_indices": lambda part: [part["num_hidden_layers"] - 1],
    **dict.fromkeys(("image_token_id", "image_token_index"), lambda _: 7),
    **dict.fromkeys(("audio_token_id", "audio_token_index"), lambda _: 8),
    **dict.fromkeys(("video_token_id", "video_token_index"), lambda _: 9),
    "pad_token_id": lambda part: 1 if part["mask_token_id"] is None else None,
    "default_language": lambda part: part["languages"][0],
}


def complete(values: Values, fills: dict[str, Fill]) -> bool:
    """Give the unset fields of `values` a plain value. True if there were any."""
    changed = False
    for _, part in parts(values):
        for key, fill in fills.items():
            if key in part and (part[key] is None or part[key] is False):
                try:
                    part[key] = fill(part)
                except (KeyError, TypeError):
                    continue  # the fields that it is computed from are unset too
                changed |= part[key] is not None
    return changed


def divide_heads(values: Values) -> bool:
    """Drop heads until they divide the hidden size. True if there were too many."""
    changed = False
    for where, part in parts(values):
        size, heads = part.get("hidden_size"), part.get("num_attention_heads")
        if where and is_count(size) and is_count(heads) and size % heads and "head_dim" not in part:
            part["num_attention_heads"] = max(n for n in range(1, heads) if size % n == 0)
            changed = True
    return changed


def add_attention(values: Values) -> None:
    """Give a hybrid model one attention layer if it has none: its cache needs one."""
    for _, part in parts(values):
        if "num_key_value_heads" in part and set(part.get("layer_types") or ()) == {
            "linear_attention"
        }:
            part["layer_types"][-1] = "full_attention"


def join_towers(values: Values) -> None:
    """Make a tower's output as wide as the text model. Their defaults are often of two sizes."""
    width = (values.get("text_config") or {}).get("hidden_size")
    for where, part in parts(values):
        if where and width and is_count(part.get(TOWER_OUTPUT)):
            part[TOWER_OUTPUT] = width
        if part.get("pixel_shuffle_ratio") and is_count(part.get("projector_output_dim")):
            # Its projector takes shuffled patches, and reads their width from the MLP's field.
            part["intermediate_size"] = int(part["hidden_size"] / part["pixel_shuffle_ratio"] ** 2)
            part["vision_output_dim"] = part["projector_output_dim"]
