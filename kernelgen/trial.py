"""A quick proof that a package reproduces a model: load, run and save its twin for real."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers.utils import logging

from .errors import KernelgenError, one_line
from .model import Twin, main_output
from .model.quiet import quietly
from .package import Package
from .patching import isolated, load_with_kernels
from .plan.probing import close, seeded

# Summing in another order moves a twin's output by about 1e-6, and wrong maths by more than 0.1.
TOLERANCE = 1e-3


def try_on_twin(package: Package, twin: Twin) -> str | None:
    """What goes wrong, if anything does."""
    with tempfile.TemporaryDirectory() as scratch, quietly(), _without_progress_bars():
        try:
            return _first_fault(package, twin, Path(scratch))
        except KernelgenError:
            raise
        except Exception as error:  # the model's code, or the package's
            return f"Transformers fails with it ({one_line(error)})"


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    before = logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def _first_fault(package: Package, twin: Twin, scratch: Path) -> str | None:
    model_class = type(twin.model)
    options = {"output_loading_info": True, "experts_implementation": "eager"}
    with isolated():
        twin.model.save_pretrained(scratch / "original")
        stock, expected = model_class.from_pretrained(
            scratch / "original", use_kernels=False, **options
        )
        stock.save_pretrained(scratch / "stock")
    model, info = load_with_kernels(model_class, scratch / "original", package, **options)
    for kind in ("missing", "unexpected", "mismatched"):
        if keys := sorted(set(info[f"{kind}_keys"]) - set(expected[f"{kind}_keys"])):
            return f"the checkpoint doesn't load whole ({keys[0]} is {kind})"

    model.save_pretrained(scratch / "kernel")
    wanted, found = (
        load_file(scratch / name / "model.safetensors") for name in ("stock", "kernel")
    )
    for key in sorted(wanted.keys() | found.keys()):
        if key not in wanted or key not in found or not torch.equal(wanted[key], found[key]):
            return f"the checkpoint doesn't save back as it was (at {key})"

    for label, step in (("", _forward), (" in cached decoding", _decode), (" in train()", _train)):
        try:
            with seeded():
                truth = step(stock, twin)
        except Exception:  # the stock model can't do this step, so no kernel has to
            continue
        with seeded():
            if truth.isfinite().all() and not close(step(model, twin), truth, TOLERANCE):
                return f"its output differs from the stock model's{label}"
    return None


def _forward(model: Any, twin: Twin) -> torch.Tensor:
    return main_output(model(**twin.inputs()))


def _decode(model: Any, twin: Twin) -> torch.Tensor:
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(
        **twin.inputs(batch=1), min_new_tokens=2, max_new_tokens=2, **options
    )
    return generated.logits[-1]


def _train(model: Any, twin: Twin) -> torch.Tensor:
    return _forward(model.train(), twin)
