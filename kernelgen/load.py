"""`kernelgen.from_pretrained`: a model with a package's kernels, on any device."""

import logging
import re
import shlex
from typing import Any

from .adapters import apply_adapter, read_adapter
from .errors import KernelgenError, Refused, UsageError
from .model import ModelSource, build_skeleton, build_twin, dump_config, resolve_model
from .package import Package, open_package
from .patching import load_with_kernels
from .project import StrPath, read_text
from .trial import try_on_twin

log = logging.getLogger(__name__)


def from_pretrained(
    model: StrPath,
    kernel: StrPath | None = None,
    *,
    kernel_version: int | None = None,
    adapter: StrPath | None = None,
    **kwargs: Any,
) -> Any:
    """Load `model` with the kernels of a project, a folder of builds or a Hub repo.

    The kernels run in `eval()` and `train()`, and no global state of Transformers is changed.
    With a PEFT `adapter`, trained with these kernels or without, the result is a `PeftModel`.
    Other arguments go to Transformers' `from_pretrained`; a repo needs `trust_remote_code=True`.
    """
    trusted = bool(kwargs.get("trust_remote_code"))
    source = resolve_model(model, trust_remote_code=trusted)
    if source.checkpoint is None:
        raise UsageError(f"{model} has no weights.", "Name a Hub id, or a checkpoint's folder.")
    package = open_package(kernel, version=kernel_version, trust_remote_code=trusted)
    _refuse_another_models_package(package, source)
    trained = None if adapter is None else read_adapter(adapter, token=kwargs.get("token"))

    wants_info = kwargs.pop("output_loading_info", False)
    loaded, info = load_with_kernels(
        source.model_class, source.checkpoint, package, output_loading_info=True, **kwargs
    )
    if info["unexpected_keys"] and hasattr(loaded, "peft_config"):
        raise Refused(
            f"{source.name} holds an adapter, and Transformers dropped its "
            f"{min(info['unexpected_keys'])}.",
            "Name the base model, and pass this one as `adapter=`.",
        )
    if info["missing_keys"] and info["unexpected_keys"]:
        raise KernelgenError(
            f"With these kernels, {min(info['missing_keys'])} is left unloaded and the "
            f"checkpoint's {min(info['unexpected_keys'])} unused.",
            f"Find out why: kernelgen check --model {shlex.quote(source.name)}",
        )
    if trained:
        stock = build_skeleton(source).model
        loaded = apply_adapter(loaded, stock, trained, offload_folder=kwargs.get("offload_folder"))
    return (loaded, info) if wants_info else loaded


def _refuse_another_models_package(package: Package, source: ModelSource) -> None:
    """Class names say nothing of the maths: Llama's norm loads into Gemma without a word."""
    if package.project and read_text(package.project.model_config) == dump_config(source):
        return
    if not re.search(r"^- kernelgen$", package.card, re.M):  # others may not run on a CPU
        return
    try:
        twin = build_twin(source)
    except Refused:
        log.warning("%s has no twin, so nothing shows that these kernels fit it.", source.name)
        return
    if fault := try_on_twin(package, twin):
        raise Refused(
            f"These kernels don't fit {source.name}: {fault}.",
            f"Write ones that do: kernelgen optimize {shlex.quote(source.name)}",
        )
