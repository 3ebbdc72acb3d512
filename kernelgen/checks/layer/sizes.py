"""Each layer is right at each true size of the model, or the sizes not tried are named."""

from contextlib import suppress

from ...compare.whole_model import compare
from ..harness.cached_steps import cached_steps
from ..harness.cases import LayerCase
from ..harness.layer_trial import Trial, try_all
from ..harness.pairs import Pair
from ..harness.subject import Subject
from ..harness.verdict import Skipped, StockFailed, failing_as, some

_CAUSE = "a fixed block or loop that is too small for one of the model's true sizes."


def run(subject: Subject) -> str:
    sizes = subject.true_sizes
    proven: list[Pair] = []  # a pair doesn't count if the stock module fails on it

    def verify(trial: Trial) -> float:
        share = trial.verify()
        proven.append(trial.pair)
        return share

    pairs = dict.fromkeys([*subject.pairs, *sizes.pairs])
    detail = try_all(subject, [(pair, LayerCase()) for pair in pairs], _CAUSE, verify)
    detail += _try_cached_steps(subject)
    if untried := sizes.untried(proven):
        layers = [f"{use.layer} is not proven at {some(words)}." for use, words in untried.items()]
        reasons = [f"No twin has the true {name}: {why}." for name, why in sizes.refused.items()]
        advice = ["A GPU, or --full, allows larger twins."] * bool(subject.capped and reasons)
        raise Skipped(" ".join([*layers, *reasons[:2], *advice]))
    return f"Every true size was tried: {detail}"


def _try_cached_steps(subject: Subject) -> str:
    lengths, states = set(), ""
    for step in subject.once(cached_steps):
        subject.step(step.label)
        with suppress(StockFailed), failing_as(_CAUSE, subject.package):
            compare(step.models.kernel, step.models.stock, step.inputs, step.run)
            lengths.add(step.tokens)
            if step.steps > 1:
                states = f" So do the cache's states, {step.steps} steps later."
    after = " and ".join(map(str, sorted(lengths)))
    return after and f" Decoding matches too, after {after} cached tokens.{states}"
