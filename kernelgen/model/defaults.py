"""Completing a default config. Some leave out what only a checkpoint's config would say."""

from collections.abc import Callable
from typing import Any

from .fields import Values, is_count, parts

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
}
# Without these it can be built, but never run.
TO_RUN: dict[str, Fill] = {
    "num_experts_per_tok": lambda part: 2 if is_count(part["n_routed_experts"]) else None,
    "attn_layer_indices": lambda part: [part["num_hidden_layers"] - 1],
    "default_language": lambda part: part["languages"][0],
}


def complete(values: Values, fills: dict[str, Fill]) -> bool:
    """Give the unset fields of `values` a plain value. Tells whether there were any."""
    changed = False
    for _, part in parts(values):
        for key, fill in fills.items():
            if key in part and (part[key] is None or part[key] is False):
                try:
                    part[key] = fill(part)
                except (KeyError, TypeError):
                    continue  # what it follows from is unset too
                changed |= part[key] is not None
    return changed


def add_attention(values: Values) -> None:
    """Give a hybrid model one attention layer if it has none: its cache needs one."""
    for _, part in parts(values):
        if "num_key_value_heads" in part and set(part.get("layer_types") or ()) == {
            "linear_attention"
        }:
            part["layer_types"][-1] = "full_attention"
