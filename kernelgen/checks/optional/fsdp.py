"""Under FSDP2, the output, the gradients and the saved checkpoint are the stock model's."""

from ..harness.sharding import check_sharded
from ..harness.subject import Subject

_CAUSE = (
    "each rank reads its slice of every part, so a plain `Concatenate` interleaves a merged "
    "weight. Use `ConcatenateRows` from the package's _support/conversion.py."
)


def run(subject: Subject) -> str:
    return check_sharded(subject, "fsdp_size", _CAUSE)
