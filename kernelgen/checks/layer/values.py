"""Very small, very large and off-centre values are as right as they are in the stock module."""

import torch

from ..harness.cases import FEW, ONE, Change, LayerCase
from ..harness.layer_trial import try_all
from ..harness.subject import Subject
from ..harness.verdict import Skipped

VALUES: dict[str, Change] = {
    "all zeros": torch.zeros_like,
    "values near 0.001": lambda x: x * 1e-3,
    "values near 30": lambda x: x * 30,
    "values near 300": lambda x: x * 300,  # their squares overflow float16
    "values of 100 ± 1": lambda x: x + 100,
    "one column of 2000": lambda x: x.index_fill(-1, x.new_zeros(1, dtype=torch.int64), 2000),
}
IN_FLOAT32: dict[str, Change] = {
    "values near 1e-12": lambda x: x * 1e-12,
    "values near 1e6": lambda x: x * 1e6,
}


def run(subject: Subject) -> str:
    dtypes = [torch.float32, torch.float16, *[torch.bfloat16] * subject.gpu]
    cases = [
        (pair, LayerCase(size, dtype, grad and pair.has_backward, note=note, values=values))
        for dtype in dtypes
        for note, values in (VALUES | IN_FLOAT32 if dtype == torch.float32 else VALUES).items()
        for size, grad in ((ONE, False), (FEW, True))
        for pair in subject.pairs
        if pair.takes_any_values
    ]
    if not cases:
        raise Skipped("The code refuses values of another kind than its example's.")
    cause = "a sum or a square in 16 bits, an exp that overflows, or eps in the wrong place."
    return try_all(subject, cases, cause)
