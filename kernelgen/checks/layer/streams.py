"""A kernel runs on the current stream, and on its tensors' device whichever one is current."""

from typing import Any

import torch

from ...model.nested import map_tensors, tensors_in
from ..harness.cases import ONE, SOME, LayerCase
from ..harness.layer_trial import Trial, try_all
from ..harness.subject import Subject

_CAUSE = "the launch goes to the default stream, or to the current device."


def run(subject: Subject) -> str:
    subject.require_gpu()
    tests = {"on a side stream": _on_side_stream}
    if torch.cuda.device_count() > 1:
        tests["on a GPU that isn't the current one"] = _on_other_device
    cases = [
        (pair, LayerCase(size, torch.bfloat16, note=note))
        for note in tests
        for size in (ONE, SOME)
        for pair in subject.pairs
    ]
    detail = try_all(subject, cases, _CAUSE, lambda trial: tests[trial.case.note](trial))
    return detail + " There is no second GPU to try." * (len(tests) == 1)


def _on_side_stream(trial: Trial) -> float:
    def late(*args: Any, **kwargs: Any) -> Any:
        """The arguments arrive behind other work, so a launch on another stream reads zeros."""
        stream, busy = torch.cuda.Stream(), torch.zeros(4096, 4096, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            trial.kernel(*args, **kwargs)  # compiles, and fills this stream's pool of memory
            empty_args, empty_kwargs = empty = map_tensors(torch.zeros_like, (args, kwargs))
            torch.cuda.synchronize()
            for _ in range(32):
                busy @ busy
            for target, value in zip(tensors_in(empty), tensors_in((args, kwargs)), strict=True):
                target.copy_(value)
            output = trial.kernel(*empty_args, **empty_kwargs)
        torch.cuda.synchronize()
        return output

    trial.reference  # noqa: B018  (if the stock module can't do this, stop here)
    return trial.verify(trial.run_kernel(call=late).results)


def _on_other_device(trial: Trial) -> float:
    def elsewhere(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(lambda tensor: tensor.to("cuda:1"), (args, kwargs))
        output = trial.kernel.to("cuda:1")(*args, **kwargs)
        return map_tensors(lambda tensor: tensor.to("cuda:0"), output)

    trial.run_kernel()  # so that anything it keeps is the first GPU's
    return trial.verify(trial.run_kernel(call=elsewhere).results)
