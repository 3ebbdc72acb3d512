"""In `train()`, results, gradients and running statistics are the original's, with one seed."""

from ...compare.module import compare_modules
from ..harness.examples import ExampleSubject
from ..harness.verdict import failing_as, summary

_CAUSE = "the layer skips a step that only train() takes, such as dropout or a batch's statistics."


def run(subject: ExampleSubject) -> str:
    shares = []
    for use in subject.originals:
        stock = subject.example(use)
        subject.step(f"{use.layer} in train()")
        with failing_as(_CAUSE, subject.package):
            shares.append(compare_modules(subject.kernel(use, stock.module), stock, train=True))
    return subject.proved(summary("Results, gradients and buffers match in train()", *shares))
