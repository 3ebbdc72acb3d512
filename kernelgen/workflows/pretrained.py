"""`from_pretrained` and `kernelize`: a model with a package's kernels, on any device."""

import copy
import logging
import re
import sys
from typing import Any

from kernels import get_local_kernel
from torch import nn
from transformers import PreTrainedModel

from ..compare.checkpoints import unloaded
from ..compare.proof import try_on_twin
from ..core.card import find_snippet
from ..core.commands import command
from ..core.errors import KernelgenError, Refused, UsageError
from ..core.project import StrPath, read_text
from ..loading.adapters import apply_adapter, read_adapter
from ..loading.arguments import PLACEMENT, model_to_load
from ..loading.package import Package, open_package
from ..loading.patching import (
    import_without_bytecode,
    load_with_kernels,
    load_without_kernels,
    own_refusal,
)
from ..model import ModelSource, build_twin, dump_config
from ..model.quiet import quietly
from ..model.skeleton import true_size_model

log = logging.getLogger(__name__)


def from_pretrained(
    model: StrPath | None,
    kernel: StrPath | None = None,
    *,
    kernel_version: int | None = None,
    adapter: StrPath | None = None,
    **kwargs: Any,
) -> Any:
    """Load `model` with the kernels of a project, a folder of builds or a Hub repo.

    The kernels run in `eval()` and `train()`, and no global state of Transformers is changed.
    With a PEFT `adapter`, trained with these kernels or without, the result is a `PeftModel`.
    Other arguments mean what they mean to Transformers' `from_pretrained`, and the kernels are
    refused if they don't fit the model that results. A repo needs `trust_remote_code=True`.
    """
    if kwargs.pop("kernel_config", None) is not None:
        raise UsageError(
            "kernelgen.from_pretrained makes the `kernel_config` from the package's card.",
            "Leave it out, or call Transformers' own `from_pretrained`.",
        )
    use_kernels = kwargs.pop("use_kernels", None)
    wants_info = kwargs.pop("output_loading_info", False)
    source = model_to_load(model, kwargs)
    kwargs.pop("code_revision", None)  # only an Auto class takes it, and the class is now known
    trained = None if adapter is None else read_adapter(adapter, token=kwargs.get("token"))

    if use_kernels is False:
        loaded, info = _load_stock(source, kwargs)
    else:
        trusted = bool(kwargs.get("trust_remote_code"))
        package = open_package(kernel, version=kernel_version, trust_remote_code=trusted)
        if not package.has_model:
            raise Refused(
                "These kernels were written with --from, and for no model of Transformers.",
                "Load the model without them, and pass it to `kernelgen.kernelize`.",
            )
        loaded, info = _load_if_it_fits(package, source, kwargs)
    if trained:
        stock = true_size_model(source)
        loaded = apply_adapter(loaded, stock, trained, offload_folder=kwargs.get("offload_folder"))
    return (loaded, info) if wants_info else loaded


def kernelize(
    model: Any,
    kernel: StrPath | None = None,
    *,
    kernel_version: int | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """Give a loaded model the kernels of a project, a folder of builds or a Hub repo, in place.

    `model` may hold the model, as a `PeftModel` or a pipeline does. It is returned. If the kernels
    don't fit it, or move weights, they are refused and it stays as it was.
    """
    package = open_package(kernel, version=kernel_version, trust_remote_code=trust_remote_code)
    module = import_without_bytecode(package)
    if not hasattr(module, "kernelize"):
        raise Refused("This package has no `kernelize`.", "If it is yours, run `kernelgen update`.")
    if not package.has_model:  # each layer tests the module's code itself, at every call
        try:
            return module.kernelize(model)
        except ValueError as error:
            raise Refused(str(error)) from None
    holder = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    inside = holder.modules() if isinstance(holder, nn.Module) else ()
    found = next((part for part in inside if isinstance(part, PreTrainedModel)), None)
    if found is None:
        raise UsageError(f"A {type(model).__name__} holds no model of Transformers.")
    name = found.name_or_path or type(found).__name__
    source = ModelSource(name, copy.deepcopy(found.config), type(found), type(found).__name__, None)
    if fault := _fault_on_twin(package, source):
        raise _misfit(source, fault)
    try:
        return module.kernelize(model)
    except ValueError as error:
        if fault := own_refusal(error):
            raise _misfit(source, fault) from None
        snippet = find_snippet(package.card) if "KernelConfig" in str(error) else None
        raise Refused(str(error), snippet or "") from None


def _load_stock(source: ModelSource, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return load_without_kernels(
        source.model_class, source.checkpoint, output_loading_info=True, **arguments
    )


def _load_if_it_fits(
    package: Package, source: ModelSource, arguments: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if fault := _fault_on_twin(package, source):
        raise _misfit(source, fault)
    try:
        loaded, info = load_with_kernels(
            source.model_class,
            source.checkpoint,
            package,
            keep_defaults=True,
            output_loading_info=True,
            **arguments,
        )
    except ValueError as error:
        if fault := own_refusal(error):
            raise _misfit(source, fault) from None
        if str(error).startswith("The checkpoint has no weight for"):
            raise Refused(str(error)) from None
        raise
    if info["unexpected_keys"] and hasattr(loaded, "peft_config"):
        raise Refused(
            f"{source.name} holds an adapter, and Transformers dropped its "
            f"{min(info['unexpected_keys'])}.",
            "Name the base model, and pass this one as `adapter=`.",
        )
    if info["missing_keys"] and info["unexpected_keys"]:
        _require_stock_keys(source, arguments, info)
    return loaded, info


def _require_stock_keys(
    source: ModelSource, arguments: dict[str, Any], info: dict[str, Any]
) -> None:
    """A checkpoint with another head leaves keys over in stock too, which is no fault of ours."""
    unplaced = {key: value for key, value in arguments.items() if key not in PLACEMENT}
    with quietly():
        _, in_stock = _load_stock(source, unplaced | {"device_map": "meta"})
    keys = unloaded(info, in_stock)
    if "missing" in keys and "unexpected" in keys:
        raise KernelgenError(
            f"With these kernels, {keys['missing'][0]} is left unloaded and the "
            f"checkpoint's {keys['unexpected'][0]} unused.",
            f"Find out why: {command('check', '--model', *_naming(source))}",
        )


def _fault_on_twin(package: Package, source: ModelSource) -> str | None:
    """A mapping goes by class names, so Llama's norm would load into Gemma with no error."""
    project = package.project
    if project and project.generated and read_text(project.model_config) == dump_config(source):
        return None
    if not re.search(r"^- kernelgen$", package.card, re.M):  # other packages may need a GPU
        return None
    try:
        twin = build_twin(source)
    except Refused:
        log.warning("%s has no twin, so nothing shows that these kernels fit it.", source.name)
        return None
    fault = try_on_twin(package, twin)
    # The package warns only once of each fall-back, and nobody has seen the twin's warnings.
    runtime = sys.modules.get(f"{get_local_kernel(package.root).__name__}._support.runtime")
    getattr(runtime, "_warned", set()).clear()
    return fault


def _naming(source: ModelSource) -> tuple[str, ...]:
    return source.checkpoint or source.name, *source.trust_option


def _misfit(source: ModelSource, fault: str) -> Refused:
    return Refused(
        f"These kernels don't fit {source.name}: {fault}.",
        f"Write ones that do: {command('optimize', *_naming(source))}",
    )
