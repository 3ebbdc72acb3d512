"""A checkpoint with each tensor in a file of its own loads to the same weights."""

from ..harness.subject import Subject
from ..harness.verdict import by_stock

_CAUSE = "the package reads the checkpoint's files itself, or keeps state between loads."


def run(subject: Subject) -> str:
    models = subject.models
    with by_stock():
        folder = models.save(models.twin.model, max_shard_size=1)
    files = len(list(folder.glob("*.safetensors")))
    count = models.require_same_weights(
        step=f"Loading {files} shards",
        load=lambda: models.load(folder),
        fault="From shards, {} gets other values than from one file.",
        cause=_CAUSE,
    )
    return f"{files} shards give the same {count} tensors."
