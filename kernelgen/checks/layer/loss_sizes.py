"""A fused loss is right at the model's true vocabulary, in each dtype and under autocast."""

from ...compare.loss import adds_loss
from ..harness.loss_trial import loss_trials
from ..harness.subject import Subject
from ..harness.verdict import Skipped, failing_as, summary

_CAUSE = "a mask, an offset or a cast in the package's loss/ folder."


def run(subject: Subject) -> str:
    if not any(map(adds_loss, subject.layers.values())):
        return "The package leaves the loss to the model."
    if not (trials := loss_trials(subject, subject.half)):
        raise Skipped("The model never calls its fused loss: see `loss`.")
    shares = []
    for trial in trials:
        subject.step(str(trial))
        with failing_as(_CAUSE, subject.package):
            shares.append(trial.verify())
    return subject.proved(
        summary(f"The loss and its gradients match at {len(shares)} sizes", *shares)
    )
