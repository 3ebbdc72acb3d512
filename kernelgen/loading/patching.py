"""Loading a checkpoint with a package's kernels through the real `from_pretrained`."""

import pkgutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from kernels import LocalLayerRepository, Mode, get_local_kernel, replace_kernel_forward_from_hub
from torch import nn
from transformers import KernelConfig, PreTrainedModel
from transformers.monkey_patching import (
    clear_patch_mapping,
    get_patch_mapping,
    register_patch_mapping,
)
from transformers.utils.kernel_config import infer_device

from ..compat import transformers as internals
from ..core.card import Use
from ..core.errors import UsageError
from ..core.project import StrPath
from .defaults import loadable_defaults
from .package import Package, require_uses

_DEVICES = ("cpu", "cuda", "rocm", "xpu", "mps")
_OWN_REFUSALS = ("This kernel was written for", "This package has no kernel")


def load_with_kernels(
    model_class: type[PreTrainedModel],
    checkpoint: StrPath | None,
    package: Package,
    /,
    *,
    mode: Mode = Mode.FALLBACK,
    keep_defaults: bool = False,
    **kwargs: Any,
) -> Any:
    """`model_class.from_pretrained` with the package, on any device, leaving no global state.

    The kernels run in every mode; pass `Mode.INFERENCE` for what a stock `KernelConfig` does.
    `keep_defaults` adds the Hub kernels that Transformers gives a hybrid model.
    """
    with isolated(require_uses(package)):
        kernel_config = LocalKernelConfig(package, mode, keep_defaults)
        loaded = model_class.from_pretrained(
            checkpoint, use_kernels=True, kernel_config=kernel_config, **kwargs
        )
        internals.hook_patched_outputs(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def load_without_kernels(
    model_class: type[PreTrainedModel], checkpoint: StrPath | None, /, **kwargs: Any
) -> Any:
    """The stock model, whatever patches an earlier load has left in this process."""
    with isolated():
        return model_class.from_pretrained(checkpoint, use_kernels=False, **kwargs)


def own_refusal(error: BaseException) -> str | None:
    """The reason, as a clause, if `error` is a package's refusal of the model it is built into."""
    text = str(error)
    if isinstance(error, ValueError) and text.startswith(_OWN_REFUSALS):
        return text[0].lower() + text[1:].rstrip(".")
    return None


@contextmanager
def isolated(uses: Sequence[Use] = ()) -> Iterator[None]:
    """Start with no class patched and the classes of `uses` registered; then undo everything."""
    patches = get_patch_mapping()
    with ExitStack() as stack:
        stack.enter_context(internals.quick_patching())
        stack.enter_context(internals.conversion_rules_restored())
        stack.enter_context(internals.output_recorders_restored())
        stack.callback(register_patch_mapping, patches)
        stack.callback(clear_patch_mapping)
        clear_patch_mapping()
        for use in uses:
            if use.register:
                stack.enter_context(registered(_class_named(use.register), str(use.key)))
        yield


class LocalKernelConfig(KernelConfig):
    """Loads a local package on any device, with its Layouts. The stock class can do neither."""

    def __init__(self, package: Package, mode: Mode, keep_defaults: bool = False) -> None:
        if ":" in str(package.root):
            raise UsageError(
                f"Transformers can't load a kernel from a path with a colon: {package.root}",
                "Move or rename the folder.",
            )
        import_without_bytecode(package)
        mapping = {use.key: f"{package.root}:{use.layer}" for use in package.uses}
        super().__init__(mapping, use_local_kernel=True)
        self.root, self.mode, self.keep_defaults = package.root, mode, keep_defaults
        self.generated = package.generated

    def sanitize_kernel_mapping(self, model: nn.Module) -> None:
        self.store_registered_layer_names(model)
        names = set(self.registered_layer_names.values())
        for key in self.kernel_mapping:
            if key not in names and not self.generated:  # probably a mistake in --use
                raise ValueError(_unknown_layer_name(key, names, model))
        super().sanitize_kernel_mapping(model)

    def create_compatible_mapping(self, model: nn.Module, compile: bool = False) -> None:
        mapping: dict[str, Any] = self.kernel_mapping
        # An entry with no device keeps a layer as it is, without the loader's warning.
        self.kernel_mapping: dict[str, Any] = {n: {} for n in self.registered_layer_names.values()}
        if self.keep_defaults:
            self.kernel_mapping |= loadable_defaults(model, infer_device(model))
        for name, (target, _) in mapping.items():
            layer = target.rpartition(":")[2]
            loaded = _LoadedLayer(layer, LocalLayerRepository(self.root, layer_name=layer).load())
            self.kernel_mapping[name] = {device: {self.mode: loaded} for device in _DEVICES}


def _unknown_layer_name(key: str, names: set[str], model: nn.Module) -> str:
    classes = {type(module).__name__: type(module) for module in model.modules()}
    meant = classes.get(key) or classes[get_close_matches(key, classes, 1, cutoff=0)[0]]
    return (
        f"The model has no layer name {key}, only {', '.join(sorted(names)) or 'classes'}. "
        f"Give any other class with its module: --use {meant.__module__}.{meant.__name__}=LAYER"
    )


def import_without_bytecode(package: Package) -> Any:
    """The loader hashes a variant's folder, and fails if another rank writes there meanwhile."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return get_local_kernel(package.root)
    finally:
        sys.dont_write_bytecode = before


@dataclass(frozen=True)
class _LoadedLayer:
    """Replaces the loader's repository, whose cache would give a rebuilt package its old code."""

    layer_name: str
    layer: type[nn.Module]

    def load(self) -> type[nn.Module]:
        return self.layer


def _class_named(dotted: str) -> Any:
    # A card is untrusted text, so it may only name classes of these libraries.
    if dotted.split(".")[0] not in ("torch", "transformers"):
        raise UsageError(
            f"The card registers {dotted}.", "Name a class of torch or of Transformers."
        )
    return pkgutil.resolve_name(dotted)


@contextmanager
def registered(cls: Any, layer_name: str) -> Iterator[None]:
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
