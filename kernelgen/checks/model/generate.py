"""`generate` gives the stock model's logits and cache through the package's CUDA graphs."""

import sys
from functools import partial
from typing import Any

from ...compare.routing import experts_in
from ...compare.tensors import Tensors
from ...compare.tolerance import judge
from ...compare.whole_model import Precision, model_reference, perform, perform_with_kernels
from ...compat.transformers import use_traceable_experts
from ...plan import graphing
from ..harness.models import Models
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped, failing_as, summary

_CAUSE = (
    "the step reads something in Python that changes between tokens, or waits for the device. A "
    "replay repeats only the launches."
)


def run(subject: Subject) -> str:
    twin = subject.models.twin
    if not graphing.generates(twin):
        return "This model doesn't generate text."
    if not hasattr(subject.models.kernel, "decode_graph"):
        kernels = subject.package.project.kernels if subject.package.project else ()
        has_layer = any(kernel.recipe == "decoder-layer" for kernel in kernels)
        if reason := has_layer and graphing.why_eager(twin):
            raise Skipped(f"It runs eagerly: {reason}.")
        return "The package leaves decoding to the model."

    short = graphing.with_short_windows(twin)
    models = subject.models if short is twin else Models(subject, short)
    kernel = models.load()
    use_traceable_experts(kernel)
    generation = sys.modules[type(kernel.decode_graph).__module__]
    shares = []
    for number, prompt in enumerate(graphing.prompts(twin), 1):
        subject.step(f"Call {number}: {graphing.STEPS} steps of a batch, float32")
        inputs = {name: tensor.to(subject.device) for name, tensor in prompt.items()}
        draw = partial(model_reference, models.stock, inputs, _generate, dict)
        with failing_as(_CAUSE, subject.package):
            # Watching the routers takes hooks, which a graph stands aside for.
            has_experts = experts_in(kernel)
            choices = perform_with_kernels(_generate, kernel, inputs)[1] if has_experts else ()
            with graphing.in_small_rooms(generation, subject.device):
                found = perform(_generate, kernel, inputs)
            if reason := graphing.not_replayed(kernel):
                raise Failed(f"generate ran eagerly, since {reason}.", _CAUSE)
            shares.append(judge(found, partial(draw, choices=choices)))
    how = "CUDA graphs" if subject.gpu else "recordings that stand in for CUDA graphs"
    return subject.proved(summary(f"Logits and the returned cache match, through {how}", *shares))


def _generate(model: Any, inputs: Tensors, precision: Precision) -> Tensors:
    with precision:
        return graphing.generated(model, inputs)
