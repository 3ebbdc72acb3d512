"""In each dtype a layer launches its kernel at some size, or warns that it doesn't."""

import re

import torch

from ...compare.tensors import dtype_name
from ..harness.cases import FEW, MANY, ONE, LayerCase
from ..harness.launched import launched_by
from ..harness.layer_trial import Trial
from ..harness.pairs import Pair
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped

_SAYS_SO = re.compile(r"kernel|fall(s|ing)?.?back", re.I)


def run(subject: Subject) -> str:
    if reason := subject.why_kernels_cant_run():
        raise Skipped(f"Nothing can be launched: {reason}")
    pairs = [p for p in subject.true_pairs if subject.device_code[p.site.use]]
    if not pairs:
        return "The layers are plain PyTorch, with no device code to launch."

    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    idle = [(pair, dtype) for pair in pairs for dtype in dtypes if not _launches(pair, dtype)]
    if not idle:
        return "Each layer launches device code in float32, float16 and bfloat16."
    subject.step("")
    what = f"{idle[0][0].label} launches no kernel in {dtype_name(idle[0][1])}"
    if warned := _warnings_about(subject, {dtype_name(dtype) for _, dtype in idle}):
        return f"{what}, and warns: {warned[-1]}"
    if not subject.gpu and not subject.package.generated and len(idle) == len(pairs) * len(dtypes):
        raise Skipped(f"{what}. It may keep its kernels for GPU tensors.")
    raise Failed(
        f"{what}, and gives no warning.", "a silent fall-back. Warn once, with the reason."
    )


def _warnings_about(subject: Subject, dtypes: set[str]) -> list[str]:
    """Those of a fall-back, unless an awkward width or another dtype brought them on."""
    return [
        message
        for step, message in subject.warnings()
        if _SAYS_SO.search(message)
        and "determinis" not in message
        and not (step.check == "widths" and "float32" in step.case)  # which meets a width first
        and set(re.findall(r"b?float\d+", step.case)) <= dtypes
    ]


def _launches(pair: Pair, dtype: torch.dtype) -> bool:
    setup = pair.setup
    for size in (FEW, ONE, MANY):
        trial = Trial(pair, LayerCase(size, dtype))
        if setup.gpu:
            if launched_by(setup, trial.run_kernel):
                return True
            continue
        with setup.dry_run() as recorded:
            trial.run_kernel()
        if recorded:
            return True
    return False
