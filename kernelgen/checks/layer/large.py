"""With more than 2^31 elements, the last rows are still right."""

from contextlib import suppress
from typing import Any

import torch

from ..harness.pairs import with_first_tensor
from ..harness.resize import resized
from ..harness.subject import Subject
from ..harness.tensors import tensors_in
from ..harness.trial import Case, Trial, one_for_each_layer, try_all
from ..harness.verdict import Skipped, StockFailed

WIDTH, INNER, ROWS, LAST = 256, 128, 2**23 + 16, 16


def run(subject: Subject) -> str:
    subject.require_gpu()
    pairs = []
    for pair in one_for_each_layer([pair for pair in subject.pairs if pair.by_row]):
        with suppress(StockFailed):
            pairs.append(resized(pair, WIDTH, INNER))
    if not pairs:
        raise Skipped("The model sets the shapes that these layers take.")
    note = f"as the last of {ROWS:,} rows"
    cases = [
        (pair, Case((1, LAST), torch.bfloat16, grad, "weights" if grad else None, note))
        for grad in (False, True)
        for pair in pairs
    ]
    cause = "offsets in 32 bits. Widen the row index first: tl.program_id(0).to(tl.int64)."
    try:
        return try_all(subject, cases, cause, _last_rows)
    finally:
        with suppress(RuntimeError):  # after a fault, which has been reported
            torch.cuda.empty_cache()


def _last_rows(trial: Trial) -> float:
    def at_the_end(*args: Any, **kwargs: Any) -> torch.Tensor:
        x = tensors_in((args, kwargs))[0]
        rows = torch.nn.functional.pad(x.reshape(LAST, WIDTH), (0, 0, ROWS - LAST, 0))
        shape = [ROWS if size == LAST else size for size in x.shape]
        args, kwargs = with_first_tensor((args, kwargs), rows.view(shape))
        y = trial.kernel(*args, **kwargs)
        return y.narrow(shape.index(ROWS), ROWS - LAST, LAST).clone()

    try:
        return trial.verify(trial.run_kernel(call=at_the_end).results)
    except torch.OutOfMemoryError:
        raise StockFailed("The GPU hasn't enough free memory.") from None
