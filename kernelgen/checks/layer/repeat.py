"""The same call gives the same result twice, and no call leaves anything behind for the next."""

import torch

from ...compare.tensors import same_bits
from ...model.nested import map_tensors
from ..harness.cases import main_paths
from ..harness.layer_trial import Trial, try_all
from ..harness.subject import Subject
from ..harness.verdict import Failed


def run(subject: Subject) -> str:
    cause = "state that is kept between calls, a race, or atomics in the forward pass."
    return try_all(subject, main_paths(subject), cause, _repeats)


def _repeats(trial: Trial) -> float:
    trial.reference  # noqa: B018  (if the stock module can't do this, stop here)
    first = trial.run_kernel().results
    kept = {name: tensor.clone() for name, tensor in first.items()}
    trial.run_kernel(
        map_tensors(_negated if trial.pair.takes_any_values else _flipped, trial.arguments)
    )
    for name in kept:
        if not same_bits(first[name], kept[name]):
            raise Failed(f"A later call overwrote the {name}.", "a buffer is used again.")

    again = trial.run_kernel().results
    # Gradients may be summed with atomics, as PyTorch's own are. They are held to the bound.
    for name in (name for name in kept if name.startswith("output")):
        if not same_bits(again[name], kept[name]):
            raise Failed(f"The {name} of the same call differs the second time.")
    trial.verify(again)

    trial.setup.step(f"{trial.setup.case}, after the weights were updated")
    with torch.no_grad():
        for parameter in (*trial.kernel.parameters(), *trial.stock.parameters()):
            parameter.mul_(-0.5)
    del trial.reference
    try:
        return trial.verify()
    except Failed as failure:
        failure.cause = "something computed from the weights is kept from an earlier call."
        raise


def _negated(tensor: torch.Tensor) -> torch.Tensor:
    return (-tensor.detach()).requires_grad_() if tensor.requires_grad else tensor


def _flipped(tensor: torch.Tensor) -> torch.Tensor:
    flipped = tensor.detach().flatten().flip(0).view(tensor.shape)
    return flipped.requires_grad_() if tensor.requires_grad else tensor
