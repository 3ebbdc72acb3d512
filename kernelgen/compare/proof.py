"""A quick proof that a package reproduces a model: load, run and save its twin for real."""

import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import util
from pathlib import Path
from typing import Any

from kernels import get_local_kernel
from transformers.utils.logging import set_tqdm_hook

from ..compat.transformers import let_kernels_take_experts
from ..compat.triton_scope import interpreting, told_to_packages
from ..core.errors import KernelgenError, one_line
from ..loading.package import Package
from ..loading.patching import isolated, load_with_kernels, load_without_kernels, own_refusal
from ..model import Twin
from ..model.quiet import quietly
from .checkpoints import differences, read_checkpoint, unloaded
from .interpreter import Interpreter
from .loss import loss_and_gradients, with_labels
from .outcomes import Failed, Skipped, StockFailed, by_stock
from .tensors import Tensors
from .tolerance import Reference, jittered_copy, judge, require_near, require_usable
from .whole_model import (
    Action,
    compare,
    decode,
    model_reference,
    perform,
    perform_with_kernels,
    prefill,
    translate_gradients,
    with_gradients,
)

log = logging.getLogger(__name__)

_OPTIONS: dict[str, Any] = {"output_loading_info": True, "experts_implementation": "eager"}


def try_on_twin(package: Package, twin: Twin) -> str | None:
    """The first thing that goes wrong, as a clause for a message, or None if all is right.

    The twin is on the CPU, where a package runs its PyTorch references.
    """
    return _attempt(_fault_in_model, package, twin)


def try_before_writing(build: Callable[[], Package], twin: Twin) -> str | None:
    """`try_on_twin`, and then the Triton code, forward and backward, under the interpreter.

    Each call of `build` must make a throwaway build with a new id, because a package decides on
    import whether it is interpreted.
    """
    package = build()
    files = (package.root / "build").rglob("*.py")
    if not util.find_spec("triton") or not any(b"triton.jit" in f.read_bytes() for f in files):
        return try_on_twin(package, twin)
    with told_to_packages(interpret=False):
        if fault := try_on_twin(package, twin):
            return fault
    with interpreting(), Interpreter().installed():
        fault = _attempt(_fault_in_kernels, build(), twin)
    return fault and f"with its Triton code running, {fault}"


def _attempt(
    find_fault: Callable[[Package, Twin, Path], str | None], package: Package, twin: Twin
) -> str | None:
    with tempfile.TemporaryDirectory() as scratch, quietly(), _without_progress_bars():
        try:
            return find_fault(package, twin, Path(scratch))
        except KernelgenError:
            raise
        except Skipped as reason:
            log.warning("Only the PyTorch code of the kernels could be tried. %s", reason)
            return None
        except Exception as error:  # the model's code, or the package's
            return own_refusal(error) or f"Transformers fails with it ({one_line(error)})"


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    before = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)


def _load_stock(twin: Twin, folder: Path) -> tuple[Any, dict[str, Any]]:
    with isolated():
        twin.model.save_pretrained(folder)
    return load_without_kernels(type(twin.model), folder, **_OPTIONS)


def _fault_in_model(package: Package, twin: Twin, scratch: Path) -> str | None:
    stock, expected = _load_stock(twin, scratch / "original")
    with isolated():
        stock.save_pretrained(scratch / "stock")
    model, info = load_with_kernels(type(stock), scratch / "original", package, **_OPTIONS)
    for kind, keys in unloaded(info, expected).items():
        return f"the checkpoint doesn't load whole ({keys[0]} is {kind})"

    model.save_pretrained(scratch / "kernel")
    saved, wanted = (read_checkpoint(scratch / name) for name in ("kernel", "stock"))
    for keys in differences(saved, wanted).values():
        return f"the checkpoint doesn't save back as it was (at {keys[0]})"

    if fault := _fault_in_inference(model, stock, twin, tokens=7):
        return fault
    if not _outputs_agree(model.train(), stock.train(), twin.inputs(), prefill):
        return "its output differs from the stock model's in train()"
    return _fault_in_loss(model, stock, twin)


def _fault_in_kernels(package: Package, twin: Twin, scratch: Path) -> str | None:
    stock, _ = _load_stock(twin, scratch)
    model, _ = load_with_kernels(type(stock), scratch, package, **_OPTIONS)
    let_kernels_take_experts(model)
    if fault := _fault_in_inference(model, stock, twin, tokens=3):
        return fault
    layers = [getattr(get_local_kernel(package.root).layers, use.layer) for use in package.uses]
    has_backward = all(getattr(layer, "has_backward", True) for layer in layers)
    if has_backward and not _gradients_agree(model, stock, twin.inputs(2, 3), with_gradients):
        return "its gradients differ from the stock model's"
    return _fault_in_loss(model, stock, twin)


def _fault_in_inference(model: Any, stock: Any, twin: Twin, tokens: int) -> str | None:
    if not _outputs_agree(model, stock, twin.inputs(2, tokens), prefill):
        return "its output differs from the stock model's"
    if not _outputs_agree(model, stock, twin.inputs(1, tokens), decode):
        return "its output differs from the stock model's in cached decoding"
    return None


def _fault_in_loss(model: Any, stock: Any, twin: Twin) -> str | None:
    if not hasattr(model, "fused_loss"):
        return None
    inputs = with_labels(twin.inputs(2, 5))
    if not _gradients_agree(model.train(), stock.train(), inputs, loss_and_gradients):
        return "its loss differs from the stock model's"
    return None


def _outputs_agree(model: Any, stock: Any, inputs: Tensors, action: Action) -> bool:
    try:
        with by_stock():
            wanted = perform(action, stock, inputs)
    except StockFailed:  # the stock model can't do this step, so no kernel has to
        return True
    if not all(tensor.isfinite().all() for tensor in wanted.values()):
        return True
    got, choices = perform_with_kernels(action, model, inputs)
    if choices:
        wanted = perform(action, stock, inputs, choices=choices)

    def without_float64(draw: int) -> Reference:
        """Estimates the stock model's error by how far a change of an ulp in its weights goes."""
        with by_stock():
            moved = perform(action, jittered_copy(stock, draw + 1), inputs, choices=choices)
        return require_usable(Reference(moved, wanted))

    try:
        require_near(got, wanted)
        with_float64 = partial(model_reference, stock, inputs, action, dict, choices=choices)
        for draw in (with_float64, without_float64):
            with suppress(StockFailed):
                judge(got, draw)
                break
    except Failed:
        return False
    return True


def _gradients_agree(model: Any, stock: Any, inputs: Tensors, action: Action) -> bool:
    try:
        with suppress(StockFailed):
            compare(model, stock, inputs, action, partial(translate_gradients, model, stock))
    except Failed:
        return False
    return True
