"""A checkpoint with each tensor in a file of its own loads to the same weights."""

from ..harness.subject import Subject
from ..harness.tensors import same_bits
from ..harness.verdict import Failed, by_stock, some

_CAUSE = "the package reads the checkpoint's files itself, or keeps state between loads."


def run(subject: Subject) -> str:
    models = subject.models
    expected = models.kernel.state_dict()
    with by_stock():
        folder = models.save(models.twin.model, max_shard_size=1)
    files = len(list(folder.glob("*.safetensors")))
    subject.step(f"Loading {files} shards")
    try:
        found = models.load(folder).state_dict()
    except Failed as failure:
        failure.cause = _CAUSE
        raise
    if differing := [name for name in expected if not same_bits(found[name], expected[name])]:
        raise Failed(
            f"From shards, {some(differing)} gets other values than from one file.", _CAUSE
        )
    return f"{files} shards give the same {len(expected)} tensors."
