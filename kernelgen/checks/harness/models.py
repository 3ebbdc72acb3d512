"""A twin saved as a checkpoint, then loaded twice: as stock, and with the package."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from kernels import Mode
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...compare.checkpoints import unloaded
from ...compare.sites import Site, find_sites
from ...compare.tensors import Tensors, poisoned_memory, same_bits
from ...compare.whole_model import translate
from ...compat.transformers import let_kernels_take_experts
from ...core.errors import Refused, one_line, root_cause
from ...loading.patching import LocalKernelConfig, isolated, load_with_kernels, load_without_kernels
from ...model import Twin, build_twin
from .setup import Setup
from .verdict import Failed, StockFailed, by_stock, failing_as, shared, some

_WONT_LOAD = (
    "the mapping doesn't fit this model. A fusion's paths are written in full; a kernel with no "
    "Layout needs a name that the model registers; a Layout takes the stock class's arguments."
)
_UNLOADED = {
    "missing": "got no value from the checkpoint",
    "unexpected": "in the checkpoint went nowhere",
    "mismatched": "got a tensor of another shape",
}


class Models:
    def __init__(self, setup: Setup, twin: Twin | None = None) -> None:
        setup.layers  # noqa: B018  (fail before the twin is built if the package won't import)
        setup.step("Building a small twin of the model", timed=False)
        self.setup = setup
        self.twin = twin or build_twin(setup.source, seed=setup.options.seed)
        try:
            with by_stock():
                self.checkpoint = self.save(self.twin.model)
                self.stock, self.stock_loading = self.load_stock(output_loading_info=True)
        except StockFailed as error:  # with every check skipped, anything would pass
            raise Refused(
                f"Transformers can't save and load a small {setup.source.model_class.__name__}, "
                f"so there is nothing to check against ({one_line(root_cause(error))}).",
                "Name another model with --model.",
            ) from error
        setup.step("")

    def save(self, model: Any, **kwargs: Any) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self.setup.scratch))
        model.save_pretrained(folder, **kwargs)
        return folder

    def load_stock(self, checkpoint: Path | str | None = None, **kwargs: Any) -> Any:
        model_class = self.setup.source.model_class
        with by_stock():
            return load_without_kernels(
                model_class, checkpoint or self.checkpoint, **self._defaults() | kwargs
            )

    def load(self, checkpoint: Path | str | None = None, **kwargs: Any) -> Any:
        """A new model with the package's kernels."""
        setup = self.setup
        with failing_as(_WONT_LOAD, setup.package), poisoned_memory():
            loaded = load_with_kernels(
                setup.source.model_class,
                checkpoint or self.checkpoint,
                setup.loadable,
                **self._defaults() | kwargs,
            )
        let_kernels_take_experts(loaded[0] if isinstance(loaded, tuple) else loaded)
        return loaded

    def load_twice(self) -> Any:
        """The second of two models, with nothing undone in between, as in a user's process."""
        setup, package = self.setup, self.setup.loadable
        with failing_as(_WONT_LOAD, setup.package), poisoned_memory(), isolated(package.uses):
            for _ in range(2):
                model = setup.source.model_class.from_pretrained(
                    self.checkpoint,
                    use_kernels=True,
                    kernel_config=LocalKernelConfig(package, Mode.FALLBACK),
                    **self._defaults(),
                )
        return model

    def _defaults(self) -> dict[str, Any]:
        placed = {"device_map": self.setup.device} if self.setup.gpu else {}
        # The other implementations of experts can't run in float64.
        return {"dtype": torch.float32, "experts_implementation": "eager", **placed}

    @shared
    def loaded(self) -> tuple[Any, dict[str, Any]]:
        """The model with kernels, and what `from_pretrained` said of its weights."""
        self.setup.step("Loading the twin with the package")
        loaded = self.load(output_loading_info=True, ignore_mismatched_sizes=True)
        self.setup.step("")
        return loaded

    @shared
    def kernel(self) -> Any:
        """The model with kernels, provided that it got all of its weights."""
        model, loading = self.loaded
        problems = [
            f"{keys[0]}{f' and {len(keys) - 1} more' * (len(keys) > 1)} {_UNLOADED[kind]}."
            for kind, keys in unloaded(loading, self.stock_loading).items()
        ]
        if problems:
            raise Failed(
                "\n".join(problems),
                "conversion_mapping lacks a rule, or a broader rule comes first and takes the key.",
            )
        return model

    def require_same_weights(
        self, step: str, load: Callable[[], Any], fault: str, cause: str
    ) -> int:
        """Require `load()` to have the weights of `kernel`, and return how many there are."""
        expected = self.kernel.state_dict()
        self.setup.step(step)
        try:
            found = load().state_dict()
        except Failed as failure:
            failure.cause = cause
            raise
        if differing := [name for name in expected if not same_bits(found[name], expected[name])]:
            raise Failed(fault.format(some(differing)), cause)
        return len(expected)

    def sites(self, model: Any) -> list[Site]:
        """Where the kernels are in `model`, which came from `load`."""
        return find_sites(model, self.stock, self.setup.layers)

    def inputs(self, batch: int, tokens: int, media: bool = True) -> Tensors:
        made = self.twin.inputs(batch, tokens, self.setup.options.seed, media)
        return {name: tensor.to(self.setup.device) for name, tensor in made.items()}

    def translate(self, tensors: Tensors) -> Tensors:
        """Tensors under stock parameter names, converted as a checkpoint of them would be."""
        return translate(self.kernel, self.stock, tensors)


def projections(module: nn.Module) -> set[str]:
    """The paths of the linear layers in `module`."""
    linear = (nn.Linear, Conv1D)
    return {path for path, child in module.named_modules() if isinstance(child, linear)}
