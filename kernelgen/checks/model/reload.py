"""A second model in one process, such as a reference model, gets the weights that the first did."""

from ..harness.subject import Subject

_CAUSE = (
    "each load registers conversion_mapping again, and a rule matches its own result. Give it a "
    "target that doesn't contain its source."
)


def run(subject: Subject) -> str:
    count = subject.models.require_same_weights(
        step="Loading the twin twice in a row",
        load=subject.models.load_twice,
        fault="At the second load, {} gets other values.",
        cause=_CAUSE,
    )
    return f"A second load gives the same {count} tensors."
