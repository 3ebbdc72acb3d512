"""Without gradients, in float32, each kernel gives the stock result at every size."""

from ..harness.subject import Subject
from ..harness.trial import Case, by_size, try_all


def run(subject: Subject) -> str:
    cause = "the maths, or a mask. In float32, `tl.dot` needs input_precision='ieee'."
    return try_all(subject, by_size(subject, Case()), cause)
