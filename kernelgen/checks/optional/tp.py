"""Under tensor parallelism, the output, the gradients and the saved checkpoint are the stock's."""

from ..harness.sharding import check_sharded
from ..harness.subject import Subject

_CAUSE = (
    "the model's plan still has the stock names, or a merged weight is sharded across its parts. "
    "End the Layout's `__init__` with `join_model`, and merge with `ConcatenateRows`."
)


def run(subject: Subject) -> str:
    return check_sharded(subject, "tp_size", _CAUSE)
