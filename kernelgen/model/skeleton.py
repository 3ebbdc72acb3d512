"""The true-size model with no storage behind it, and how each of its modules was made."""

import functools
import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch.nn.modules.module import register_module_module_registration_hook
from transformers import PreTrainedModel

from ..core.errors import Refused, UsageError, one_line
from .config_limits import module_counter
from .quiet import on_meta
from .source import ModelSource

# Kept on the module while the model is built, so that a deep copy of a layer takes it along.
_RECORD = "_kernelgen_init_arguments"


@dataclass(frozen=True)
class Skeleton:
    model: PreTrainedModel  # on the meta device
    # By module path, without `self`. A module made at import time has no entry.
    init_arguments: Mapping[str, inspect.BoundArguments]


def build_skeleton(source: ModelSource) -> Skeleton:
    # Build twice: the first build finds the classes whose `__init__` calls the second records.
    classes = {type(module) for module in true_size_model(source).modules()}
    with _recording(classes):
        model = true_size_model(source)
    signature_of: Any = functools.cache(_init_signature)  # `weight_norm` makes a class each time
    arguments = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if _RECORD in vars(module):
            args, kwargs = vars(module)[_RECORD]
            arguments[path] = signature_of(type(module)).bind(*args, **kwargs)
    for module in model.modules():
        vars(module).pop(_RECORD, None)
    return Skeleton(model, arguments)


def true_size_model(source: ModelSource) -> PreTrainedModel:
    try:
        with register_module_module_registration_hook(module_counter(source.name)):
            return on_meta(source.model_class, source.config)
    except UsageError:
        raise
    except ImportError as error:
        raise Refused(
            f"{source.name} needs a library that isn't installed.", " ".join(str(error).split())
        ) from error
    except Exception as error:
        raise Refused(
            f"Transformers can't build {source.model_class.__name__} from the config of "
            f"{source.name} ({one_line(error)}).",
            "Name a checkpoint that loads, or its config.",
        ) from error


def _init_signature(cls: Any) -> inspect.Signature:
    signature = inspect.signature(cls.__init__)
    return signature.replace(parameters=list(signature.parameters.values())[1:])


@contextmanager
def _recording(classes: Iterable[Any]) -> Iterator[None]:
    with ExitStack() as undo:
        for cls, init in [(cls, cls.__init__) for cls in classes]:
            if "__init__" in vars(cls):
                undo.callback(setattr, cls, "__init__", init)
            else:
                undo.callback(delattr, cls, "__init__")
            cls.__init__ = _recorder(init)
        yield


def _recorder(init: Any) -> Any:
    @functools.wraps(init)
    def record(self: Any, /, *args: Any, **kwargs: Any) -> None:
        vars(self).setdefault(_RECORD, (args, kwargs))  # the outermost call comes first
        init(self, *args, **kwargs)

    return record
