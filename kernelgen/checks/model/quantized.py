"""The package's formats of quantised weights give the right output, stay packed and save back.

The exact result is the dequantised model's, and the stock library on the same bytes sets the bound.
"""

import copy
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

import torch

from ...compare.checkpoints import differences, read_checkpoint
from ...compare.exact import in_float64
from ...compare.quantised import SCHEMES, Scheme, dequantised, save
from ...compare.routing import experts_in
from ...compare.tensors import Tensors, cast, dtype_name
from ...compare.tolerance import Reference, jittered_copy, judge, require_usable
from ...compare.whole_model import Choices, perform, perform_with_kernels, prefill
from ...compat.quantisers import computing_in, fp8_anywhere
from ...core.errors import Refused
from ...model.twin import twin_with_true_sizes
from ...model.width import Asked
from ..harness.launched import launched_by
from ..harness.models import Models
from ..harness.probes import ROUND_WIDTH
from ..harness.subject import Subject
from ..harness.true_sizes import PARTIAL_TWIN
from ..harness.verdict import Skipped, by_stock, fail_on, failing_as, some, summary

SIZES = ((1, 1), (2, 5))  # in float32 the second is unpacked, and in 16 bits it is streamed
_EXPERTS = "fp8_experts"
_UNPACKED = "a layer was unpacked, or its weights were changed."
_CAUSE = "a format's file in quantized/ reads its bytes or its scales in another order."


def run(subject: Subject) -> str:
    subject.models.kernel  # noqa: B018  (its failure is the better message)
    readers = subject.readers
    schemes = [s for s in SCHEMES if s.format in readers or (not s.library and _EXPERTS in readers)]
    if not schemes:
        return "The package reads no quantised weights."
    models, shares, untried = _round(subject), {}, []
    for scheme in schemes:
        try:
            shares[scheme.name] = _prove(subject, models, scheme)
        except Skipped as obstacle:
            untried.append(f"{scheme.name}: {obstacle}")
    subject.step("")
    proved = f"Read in place, and saved back: {'; '.join(shares)}"
    detail = [summary(proved, *shares.values())] if shares else []
    if {s.format for s in schemes if s.name in shares} != {s.format for s in schemes}:
        raise Skipped(" ".join([*untried, *detail]))
    return subject.proved(" ".join([*detail, *untried]))


def _round(subject: Subject) -> Models:
    """A twin whose widths are whole blocks, and whose weights are the same in 16 bits."""
    twin, asked = subject.models.twin, Asked(ROUND_WIDTH, 2 * ROUND_WIDTH)
    with suppress(Refused):
        limits: Any = {"most_numbers": PARTIAL_TWIN[subject.capped], "wanted": bool}
        twin = twin_with_true_sizes(subject.source, twin, asked, **limits) or twin
    return Models(subject, replace(twin, model=_in(torch.float32, _in(subject.half, twin.model))))


def _in(dtype: torch.dtype, model: Any) -> Any:
    """A copy. As in loading, buffers such as the rotary frequencies keep their dtype."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = cast(weight.data, dtype)
    return model


@fp8_anywhere()
def _prove(subject: Subject, models: Models, scheme: Scheme) -> float:
    if scheme.library and not util.find_spec(scheme.library.replace("-", "_")):
        raise Skipped(f"It needs {scheme.library}: pip install {scheme.library}.")
    subject.step(f"Quantising the twin: {scheme.name}", timed=False)
    folder = Path(tempfile.mkdtemp(dir=subject.scratch))
    is_block_fp8, has_experts = scheme.library is None, bool(experts_in(models.stock))
    options = {}
    if is_block_fp8:
        options["modules_to_not_convert"] = _not_in_blocks(models.stock, subject.readers)
    with by_stock():
        scheme.write(models.load_stock, folder, **options)
        dense = dequantised(partial(models.load_stock, folder), scheme.library or "fp8")
    shares = []
    for dtype in (torch.float32, subject.half)[: 2 - has_experts]:  # 16 bits choose other experts
        subject.step(f"Loading {scheme.name} in {dtype_name(dtype)}")
        stock = None
        if not is_block_fp8:
            stock = computing_in(models.load_stock(folder, dtype=dtype), dtype)
        kernel = computing_in(models.load(folder, dtype=dtype), dtype)
        for batch, tokens in SIZES:
            subject.step(f"{scheme.name}: {batch}x{tokens} tokens, {dtype_name(dtype)}")
            inputs = {name: cast(t, dtype) for name, t in models.inputs(batch, tokens).items()}
            with failing_as(_CAUSE, subject.package):
                got, choices = perform_with_kernels(prefill, kernel, inputs)
                shares.append(judge(got, partial(_reference, stock, dense, dtype, inputs, choices)))
        if dtype is torch.float32:
            _require_packed(subject, models, kernel, folder, scheme)
    return max(shares)


def _not_in_blocks(model: Any, readers: set[str]) -> list[str]:
    """The head, what Transformers can't divide into blocks, and experts that no kernel reads."""
    experts = experts_in(model)
    return [
        path
        for path, module in model.named_modules()
        if module is model.get_output_embeddings()
        or (path in experts and _EXPERTS not in readers)
        or any(size % 32 for w in module.parameters(False) if w.ndim > 1 for size in w.shape[-2:])
    ]


def _reference(
    stock: Any, dense: Any, dtype: torch.dtype, inputs: Tensors, choices: Choices, draw: int
) -> Reference:
    """Where stock can't run, and for a second opinion, the dequantised model stands in for it."""
    with by_stock():
        model = jittered_copy(dense, draw)
        witness = stock if stock and not draw else _in(dtype, model)
        own = perform(prefill, witness, inputs, choices=choices)
        wide = {name: cast(tensor, torch.float64) for name, tensor in inputs.items()}
        exact = perform(prefill, model.double(), wide, in_float64(), choices)
    return require_usable(Reference(own, exact))


def _require_packed(
    subject: Subject, models: Models, kernel: Any, folder: Path, scheme: Scheme
) -> None:
    subject.step("One token's launches, and saving")
    ran = launched_by(subject, lambda: perform(prefill, kernel, models.inputs(1, 1)))
    with failing_as(_UNPACKED, subject.package):
        saved = save(kernel, folder / "again")
    found = differences(read_checkpoint(saved), read_checkpoint(folder))
    problems = [f"The saved checkpoint {how} {some(keys)}." for how, keys in found.items()]
    fail_on(problems, _UNPACKED)
    if not ran & {"packed_row", "unpack_weights", "packed_slots", "multiply_rows"}:
        raise Skipped(f"No kernel read the twin's weights in {scheme.name}.")
