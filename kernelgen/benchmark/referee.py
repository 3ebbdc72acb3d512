"""Verifying an entrant's result before it is timed."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compare.tensors import distance
from ..compare.tolerance import BFLOAT16_MODEL_LIMIT, bound, rms_bound, rms_error
from ..model.nested import tensors_in
from .contenders import DTYPE


class WrongResult(Exception):
    """An entrant's result isn't the stock result."""


class Referee:
    """The first result that it verifies must be stock's, which sets the bounds for the others.

    A whole model has no float32 `exact` result, so it is compared with stock's, within a loose
    fixed limit.
    """

    def __init__(
        self, digest: Callable[[Any], Sequence[Tensor]], exact: Sequence[Tensor] | None
    ) -> None:
        self.digest, self.reference = digest, exact or ()
        self.bounds: list[tuple[float, float]] = []  # on the RMS error, and on any one element

    @torch.no_grad()
    def verify(self, result: Any) -> float:
        """The largest relative RMS error among the tensors of `result`."""
        tensors = self.digest(result)
        if not self.reference:
            self.reference = [tensor.clone() for tensor in tensors]
            self.bounds = [(BFLOAT16_MODEL_LIMIT, math.inf)] * len(tensors)
        if not tensors or [t.shape for t in tensors] != [t.shape for t in self.reference]:
            raise WrongResult("its result isn't of the stock result's shape")
        pairs = list(zip(tensors, self.reference, strict=True))
        self.bounds = self.bounds or [(rms_bound(*p, DTYPE), bound(*p, DTYPE)) for p in pairs]
        errors = [rms_error(*pair) for pair in pairs]
        for pair, error, (rms, each) in zip(pairs, errors, self.bounds, strict=True):
            if not math.isfinite(error):
                raise WrongResult("its result isn't finite")
            if error > rms:
                raise WrongResult(f"its result is wrong: an error of {error:.2g}, over {rms:.2g}")
            if math.isfinite(each) and (off := distance(*pair)) > each:
                raise WrongResult(f"its result is wrong: a value off by {off:.2g}, over {each:.2g}")
        return max(errors)


def floats_in(value: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(value) if tensor.is_floating_point()]
