"""Without gradients, in float32, each kernel gives the stock result at every size."""

from ..harness.cases import LayerCase, by_size
from ..harness.layer_trial import try_all
from ..harness.subject import Subject


def run(subject: Subject) -> str:
    cause = "the maths, or a mask. In float32, `tl.dot` needs input_precision='ieee'."
    return try_all(subject, by_size(subject, LayerCase()), cause)
