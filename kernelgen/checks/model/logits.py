"""A prefill gives the stock model's logits."""

from ...compare.whole_model import compare
from ..harness.subject import Subject
from ..harness.verdict import failing_as, summary

_CAUSE = "the kernel's maths, or how its weights are mapped. `forward` narrows it down."


def run(subject: Subject) -> str:
    models = subject.models
    kernel = models.kernel
    subject.step("Prefill of 2x9 tokens, float32")
    with failing_as(_CAUSE, subject.package):
        share = compare(kernel, models.stock, models.inputs(2, 9))
    return subject.proved(summary("A prefill matches", share))
