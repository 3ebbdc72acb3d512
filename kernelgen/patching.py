"""Loading a checkpoint with a package's kernels through the real `from_pretrained`."""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from kernels import LocalLayerRepository, Mode, get_local_kernel, replace_kernel_forward_from_hub
from torch import nn
from transformers import KernelConfig, PreTrainedModel
from transformers.monkey_patching import (
    clear_patch_mapping,
    get_patch_mapping,
    register_patch_mapping,
)

from . import internals
from .card import Use
from .errors import UsageError
from .package import Package, require_uses
from .project import StrPath

_DEVICES = ("cpu", "cuda", "rocm", "xpu", "mps")


def load_with_kernels(
    model_class: type[PreTrainedModel],
    checkpoint: StrPath | None,
    package: Package,
    *,
    mode: Mode = Mode.FALLBACK,
    **kwargs: Any,
) -> Any:
    """`model_class.from_pretrained` with the package, on any device, leaving no global state.

    The kernels run in every mode; pass `Mode.INFERENCE` for what a stock `KernelConfig` does.
    """
    with isolated(require_uses(package)):
        loaded = model_class.from_pretrained(
            checkpoint, use_kernels=True, kernel_config=LocalKernelConfig(package, mode), **kwargs
        )
        internals.keep_own_output_recorders(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


@contextmanager
def isolated(uses: Sequence[Use] = ()) -> Iterator[None]:
    """Start with no class patched and the classes of `uses` registered; then undo everything."""
    patches = get_patch_mapping()
    with ExitStack() as stack:
        stack.enter_context(internals.conversion_rules_restored())
        stack.enter_context(internals.output_recorders_restored())
        stack.callback(register_patch_mapping, patches)
        stack.callback(clear_patch_mapping)
        clear_patch_mapping()
        for use in uses:
            if use.register:
                stack.enter_context(_registered(use.register, str(use.key)))
        yield


class LocalKernelConfig(KernelConfig):
    """The stock config refuses the CPU, and its local mode fails on a Layout."""

    def __init__(self, package: Package, mode: Mode) -> None:
        if ":" in str(package.root):
            raise UsageError(
                f"Transformers can't load a kernel from a path with a colon: {package.root}",
                "Move or rename the folder.",
            )
        _import_without_bytecode(package)
        mapping = {use.key: f"{package.root}:{use.layer}" for use in package.uses}
        super().__init__(mapping, use_local_kernel=True)
        self.root, self.mode = package.root, mode

    def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
        mapping: dict[str, Any] = self.kernel_mapping
        # An entry with no device keeps a layer as it is, without the loader's warning.
        self.kernel_mapping: dict[str, Any] = {n: {} for n in self.registered_layer_names.values()}
        for name, (target, _) in mapping.items():
            layer = target.rpartition(":")[2]
            loaded = _LoadedLayer(layer, LocalLayerRepository(self.root, layer_name=layer).load())
            self.kernel_mapping[name] = {device: {self.mode: loaded} for device in _DEVICES}


def _import_without_bytecode(package: Package) -> None:
    """The loader hashes a variant's folder, and fails if another rank writes there meanwhile."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        get_local_kernel(package.root)
    finally:
        sys.dont_write_bytecode = before


@dataclass(frozen=True)
class _LoadedLayer:
    """The loader remembers layers by folder, which would hand a rebuilt package its old code."""

    layer_name: str
    layer: type[nn.Module]

    def load(self) -> type[nn.Module]:
        return self.layer


@contextmanager
def _registered(dotted: str, layer_name: str) -> Iterator[None]:
    # A card is text from anywhere, so it may name classes of these libraries only.
    if dotted.split(".")[0] not in ("torch", "transformers"):
        raise UsageError(
            f"The card registers {dotted}.", "Name a class of torch or of Transformers."
        )
    cls = pkgutil.resolve_name(dotted)
    before = dict(vars(cls))
    replace_kernel_forward_from_hub(cls, layer_name)
    try:
        yield
    finally:
        for name in ("kernel_layer_name", "kernel_condition"):
            if name in before:
                setattr(cls, name, before[name])
            else:
                delattr(cls, name)
