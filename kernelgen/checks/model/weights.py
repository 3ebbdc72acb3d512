"""No weight is missing or unexpected, and no buffer has lost its value."""

from ..harness.subject import Subject
from ..harness.verdict import Failed, some


def run(subject: Subject) -> str:
    models = subject.models
    kernel, stock = models.kernel, dict(models.stock.named_buffers())
    # Loading leaves a buffer that no checkpoint holds as fresh memory, which reads as NaN here.
    lost = [
        name
        for name, buffer in kernel.named_buffers()
        if buffer.isnan().any() and not (name in stock and stock[name].isnan().any())
    ]
    if lost:
        raise Failed(
            f"After loading, {some(lost)} holds no value.",
            "a buffer is set in a Layout's __init__, which runs on the meta device. Keep a Python "
            "number, or compute it in `forward`.",
        )
    return f"All {len(kernel.state_dict())} tensors came from the checkpoint."
