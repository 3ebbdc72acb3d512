"""A twin saved as a checkpoint, then loaded twice: as stock, and with the package."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from kernels import Mode
from torch import nn
from transformers.pytorch_utils import Conv1D

from ... import internals
from ...errors import Refused, one_line
from ...model import build_twin
from ...patching import LocalKernelConfig, isolated, load_with_kernels
from .tensors import Tensors, poisoned_memory, same_bits
from .verdict import Failed, StockFailed, by_stock, failing_as, root_cause, shared, some

if TYPE_CHECKING:
    from .subject import Subject

_WONT_LOAD = (
    "the mapping doesn't fit this model. A fusion's paths are written in full; a kernel with no "
    "Layout needs a name that the model registers; a Layout takes the stock class's arguments."
)


class Models:
    def __init__(self, subject: "Subject", **widths: int) -> None:
        subject.layers  # noqa: B018  (no twin is worth building for a package that won't import)
        subject.step("Building a small twin of the model", timed=False)
        self.subject = subject
        self.twin = build_twin(subject.source, seed=subject.options.seed, **widths)
        try:
            with by_stock():
                self.checkpoint = self.save(self.twin.model)
                self.stock, self.stock_loading = self.load_stock(output_loading_info=True)
        except StockFailed as error:  # with every check skipped, anything would pass
            raise Refused(
                f"Transformers can't save and load a small {subject.source.model_class.__name__}, "
                f"so there is nothing to check against ({one_line(root_cause(error))}).",
                "Name another model with --model.",
            ) from error
        subject.step("")

    def save(self, model: Any, **kwargs: Any) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.subject.scratch))
        model.save_pretrained(folder, **kwargs)
        return folder

    def load_stock(self, checkpoint: Path | str | None = None, **kwargs: Any) -> Any:
        model_class = self.subject.source.model_class
        with by_stock(), isolated():
            return model_class.from_pretrained(
                checkpoint or self.checkpoint, use_kernels=False, **self._defaults() | kwargs
            )

    def load(self, checkpoint: Path | str | None = None, **kwargs: Any) -> Any:
        """A new model with the package's kernels."""
        subject = self.subject
        with failing_as(_WONT_LOAD, subject.package), poisoned_memory():
            return load_with_kernels(
                subject.source.model_class,
                checkpoint or self.checkpoint,
                subject.loadable,
                **self._defaults() | kwargs,
            )

    def load_twice(self) -> Any:
        """The second of two models, with nothing undone in between, as in a user's process."""
        subject, package = self.subject, self.subject.loadable
        with failing_as(_WONT_LOAD, subject.package), poisoned_memory(), isolated(package.uses):
            for _ in range(2):
                model = subject.source.model_class.from_pretrained(
                    self.checkpoint,
                    use_kernels=True,
                    kernel_config=LocalKernelConfig(package, Mode.FALLBACK),
                    **self._defaults(),
                )
        return model

    def _defaults(self) -> dict[str, Any]:
        placed = {"device_map": self.subject.device} if self.subject.gpu else {}
        # The other ways to run experts have no float64.
        return {"dtype": torch.float32, "experts_implementation": "eager", **placed}

    @shared
    def loaded(self) -> tuple[Any, dict[str, Any]]:
        """The model with kernels, and what `from_pretrained` said of its weights."""
        self.subject.step("Loading the twin with the package")
        loaded = self.load(output_loading_info=True, ignore_mismatched_sizes=True)
        self.subject.step("")
        return loaded

    @shared
    def kernel(self) -> Any:
        """The model with kernels, provided that it got all of its weights."""
        model, loading = self.loaded
        problems = []
        for kind, verb in [
            ("missing_keys", "got no value from the checkpoint"),
            ("unexpected_keys", "in the checkpoint went nowhere"),
            ("mismatched_keys", "got a tensor of another shape"),
        ]:
            names = sorted(map(_key, set(loading[kind]) - set(self.stock_loading[kind])))
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            problems += [f"{name}{more} {verb}." for name in names[:1]]
        if problems:
            raise Failed(
                "\n".join(problems),
                "conversion_mapping lacks a rule, or a broader rule comes first and takes the key.",
            )
        return model

    def require_same_weights(
        self, step: str, load: Callable[[], Any], fault: str, cause: str
    ) -> int:
        """The number of tensors in `load()`, all equal to `kernel`'s. `fault` takes the others."""
        expected = self.kernel.state_dict()
        self.subject.step(step)
        try:
            found = load().state_dict()
        except Failed as failure:
            failure.cause = cause
            raise
        if differing := [name for name in expected if not same_bits(found[name], expected[name])]:
            raise Failed(fault.format(some(differing)), cause)
        return len(expected)

    def inputs(self, batch: int, tokens: int) -> Tensors:
        made = self.twin.inputs(batch, tokens, self.subject.options.seed)
        return {name: tensor.to(self.subject.device) for name, tensor in made.items()}

    def translate(self, tensors: Tensors) -> Tensors:
        """Tensors under stock parameter names, converted as a checkpoint of them would be."""
        return internals.as_loaded(self.kernel, internals.as_saved(self.stock, tensors))


def _key(entry: str | tuple[str, ...]) -> str:
    return entry if isinstance(entry, str) else entry[0]


def projections(module: nn.Module) -> set[str]:
    """The paths of the linear layers in `module`."""
    linear = (nn.Linear, Conv1D)
    return {path for path, child in module.named_modules() if isinstance(child, linear)}


def gradients(module: nn.Module) -> Tensors:
    """Of every parameter that asks for one. One that got none has zeros."""
    return {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }
