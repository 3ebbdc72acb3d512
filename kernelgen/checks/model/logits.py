"""A prefill gives the stock model's logits."""

from ..harness.subject import Subject
from ..harness.verdict import failing_as
from ..harness.whole import SEE_THE_LAYER, compare, summary


def run(subject: Subject) -> str:
    models = subject.models
    kernel = models.kernel
    subject.step("Prefill of 2x9 tokens, float32")
    with failing_as(SEE_THE_LAYER, subject.package):
        share = compare(kernel, models.stock, models.inputs(2, 9))
    return subject.proved(summary("A prefill matches", share))
