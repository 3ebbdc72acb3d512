"""On its example, each layer or function launches its device code."""

from ..harness.cases import LayerCase
from ..harness.examples import ExampleSubject
from ..harness.launched import launched_by
from ..harness.layer_trial import Trial
from ..harness.verdict import Failed, Skipped, some

_FALLS_BACK = "Running PyTorch code"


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
            if not device_code.is_among(ran):
                warned = [text for _, text in subject.warnings() if _FALLS_BACK in text]
                raise Failed(
                    " ".join(
                        [f"{pair.site.use.layer} launches none of its kernels.", *warned[-1:]]
                    ),
                    "a condition takes the fall-back. If the code in original/ has changed, run "
                    "`kernelgen update`.",
                )
    if not launched:
        return "Each layer is plain PyTorch, with no device code to launch."
    return f"Launched {some(sorted(launched))}."
