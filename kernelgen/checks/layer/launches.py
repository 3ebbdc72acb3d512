"""In each dtype a layer launches its kernel at some size, or warns that it doesn't."""

import re

import torch

from ..harness import machine
from ..harness.device_code import launched_by
from ..harness.pairs import Pair
from ..harness.subject import Subject
from ..harness.tensors import dtype_name
from ..harness.trial import FEW, MANY, ONE, Case, Trial
from ..harness.verdict import Failed, Skipped


def run(subject: Subject) -> str:
    project = subject.package.project
    if not subject.gpu and project and project.backend == "cuda":
        raise Skipped("CUDA code needs a GPU.")
    pairs = [p for p in subject.true_pairs or subject.pairs if subject.device_code[p.site.use]]
    if not pairs:
        return "The layers are plain PyTorch, with no device code to launch."
    if not (subject.gpu or machine.interprets()):
        raise Skipped("Triton can't run here.")

    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    idle = [(pair, dtype) for pair in pairs for dtype in dtypes if not _launches(pair, dtype)]
    if not idle:
        return "Each layer launches device code in float32, float16 and bfloat16."
    subject.step("")
    what = f"{idle[0][0].label} launches no kernel in {dtype_name(idle[0][1])}"
    if warned := [w for w in subject.warnings if re.search(r"kernel|fall(s|ing)?.?back", w, re.I)]:
        return f"{what}, and warns: {warned[-1]}"
    if not subject.gpu and project is None and len(idle) == len(pairs) * len(dtypes):
        raise Skipped(f"{what}. It may keep its kernels for GPU tensors.")
    raise Failed(
        f"{what}, and gives no warning.", "a silent fall-back. Warn once, with the reason."
    )


def _launches(pair: Pair, dtype: torch.dtype) -> bool:
    subject = pair.models.subject
    for size in (FEW, ONE, MANY):
        trial = Trial(pair, Case(size, dtype))
        if subject.gpu:
            if launched_by(subject, trial.run_kernel):
                return True
            continue
        with subject.interpreter.dry() as recorded:
            trial.run_kernel()
        if recorded:
            return True
    return False
