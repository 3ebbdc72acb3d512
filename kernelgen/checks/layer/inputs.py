"""A kernel writes to neither its input, nor its weights, nor the gradient that comes in."""

from ...compare.tensors import Tensors, same_bits
from ..harness.cases import main_paths
from ..harness.layer_trial import Trial, try_all
from ..harness.subject import Subject
from ..harness.verdict import Failed


def run(subject: Subject) -> str:
    cause = "a store to an argument. A residual connection still needs it: allocate a new tensor."
    return try_all(subject, main_paths(subject), cause, _leaves_alone)


def _leaves_alone(trial: Trial) -> None:
    # The stock module shows what the arguments should be afterwards, which is nearly always as is.
    expected = trial.run_stock().given | {n: t.clone() for n, t in _weights(trial).items()}
    found = trial.run_kernel().given | _weights(trial)
    for name in expected:
        if name in found and not same_bits(found[name], expected[name]):
            raise Failed(f"The {name} was overwritten.")


def _weights(trial: Trial) -> Tensors:
    return {f"parameter {name}": p.detach() for name, p in trial.kernel.named_parameters()}
