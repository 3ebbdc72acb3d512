"""On its example, each layer or function launches its device code."""

from ..harness.cases import LayerCase
from ..harness.examples import ExampleSubject
from ..harness.launched import launched_by
from ..harness.layer_trial import Trial
from ..harness.verdict import Skipped, fail_on, some

_ON_THE_EXAMPLE = ("mapping", "kernel-ran")
_CAUSE = "a condition takes the fall-back. If original/ has changed, run `kernelgen update`."


def run(subject: ExampleSubject) -> str:
    pairs = [
        subject.pair(use, o.shrinker.small, "its example") for use, o in subject.originals.items()
    ]
    if reason := subject.why_kernels_cant_run():
        raise Skipped(f"Nothing can be launched: {reason}")
    launched: set[str] = set()
    for pair in pairs:
        if device_code := subject.device_code[pair.site.use]:
            launched |= (ran := launched_by(subject, Trial(pair, LayerCase()).launch))
            # A package warns only once, and `mapping` has run the same example.
            warned = [text for step, text in subject.warnings() if step.check in _ON_THE_EXAMPLE]
            problems = [text for text in warned if text.startswith("Running PyTorch code")]
            if not device_code.is_among(ran):
                problems.insert(0, f"{pair.site.use.layer} launches none of its kernels.")
            fail_on(problems, _CAUSE)
    if not launched:
        return "Each layer is plain PyTorch, with no device code to launch."
    return f"Launched {some(sorted(launched))}."
