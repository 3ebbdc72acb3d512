"""Proving a package on a model's real weights, when that costs no download."""

import json
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from ..checks import Report, check
from ..core.commands import command
from ..core.project import read_text
from ..model import ModelSource

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def check_with_weights(root: Path, source: ModelSource) -> Report:
    """Every default check, with `real-weights` if the model's weights are on this machine."""
    checkpoint, trust = source.checkpoint, source.has_own_code
    if checkpoint and is_at_hand(checkpoint):
        return check(root, model=checkpoint, trust_remote_code=trust)

    report = check(root, model=source.code_folder, trust_remote_code=trust)
    weights = "--model", checkpoint or "CHECKPOINT", *source.trust_option
    why = "The weights aren't downloaded" if checkpoint else "Only a config was given"
    prove = command("check", root, "--only", "real-weights", *weights)
    detail = f"{why}. To prove the real logits:\n{prove}"
    checks = (replace(c, detail=detail) if c.name == "real-weights" else c for c in report.checks)
    return replace(report, checks=tuple(checks))


def is_at_hand(checkpoint: str) -> bool:
    """Whether `checkpoint` is a folder, or a Hub model with every shard in the cache."""
    if Path(checkpoint).is_absolute():
        return True

    def cached(name: str) -> Path | None:
        found = try_to_load_from_cache(checkpoint, name)
        return Path(found) if isinstance(found, str) else None

    for name in _WEIGHTS:
        if cached(name):
            return True
        if index := cached(f"{name}.index.json"):
            return all(map(cached, set(json.loads(read_text(index))["weight_map"].values())))
    return False
