"""With more than 2^31 elements, the last rows are still right."""

from contextlib import suppress
from typing import Any

import torch

from ...model.nested import map_tensors, tensors_in
from ..harness.cases import LayerCase, one_for_each_layer
from ..harness.layer_trial import Trial, try_all
from ..harness.resize import resized
from ..harness.subject import Subject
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
        (pair, LayerCase((1, LAST), torch.bfloat16, grad, "weights" if grad else None, note))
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
        shape = [ROWS if size == LAST else size for size in tensors_in((args, kwargs))[0].shape]

        def padded(x: torch.Tensor) -> torch.Tensor:
            rows = torch.nn.functional.pad(x.reshape(LAST, WIDTH), (0, 0, ROWS - LAST, 0))
            return rows.view(shape)

        args, kwargs = map_tensors(padded, (args, kwargs))
        y = trial.kernel(*args, **kwargs)
        return y.narrow(shape.index(ROWS), ROWS - LAST, LAST).clone()

    try:
        return trial.verify(trial.run_kernel(call=at_the_end).results)
    except RuntimeError as error:  # through the stable ABI it is no `torch.OutOfMemoryError`
        if "out of memory" not in str(error):
            raise
        raise StockFailed("The GPU hasn't enough free memory.") from None
