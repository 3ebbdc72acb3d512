"""The card's other route: `kernelize` on a stock model gives what the `KernelConfig` does."""

from ...compare.whole_model import compare
from ...compat.transformers import let_kernels_take_experts
from ..harness.subject import Subject
from ..harness.verdict import Failed, fail_on, failing_as, summary

_CAUSE = "`KERNELS` in __init__.py isn't the card's mapping, or a Layout's `prepare` lacks a step."


def run(subject: Subject) -> str:
    if ".kernelize(" not in subject.package.card:
        return "The card shows no `kernelize`."
    models = subject.models
    models.kernel  # noqa: B018  (its failure is the better message)
    model = models.load_stock()
    parameters = [*map(id, model.parameters())]
    subject.step("kernelize, and a prefill of 2x9 tokens, float32")
    with failing_as(_CAUSE, subject.package):
        try:
            subject.module.kernelize(model)
        except ValueError as refusal:
            raise Failed(str(refusal), "the card shows a route that the package refuses.") from None
        table = subject.module.KERNELS
        missing = [use.layer for use in subject.layers if table.get(use.key) != use.layer]
        fail_on([f"kernelize leaves out {layer}." for layer in missing], _CAUSE)
        if [*map(id, model.parameters())] != parameters:
            raise Failed("kernelize replaces parameters, which an optimizer wouldn't see.", _CAUSE)
        let_kernels_take_experts(model)
        share = compare(model, models.stock, models.inputs(2, 9))
    return subject.proved(summary("A loaded model takes the kernels, and a prefill matches", share))
