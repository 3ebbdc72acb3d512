"""What every Layout needs, to pass for the stock module that it replaces."""

import copy
import inspect
from typing import Any

from torch import nn

from .holders import for_each_model


class LayoutBase(nn.Module):
    """Put it after the stock class among a Layout's bases."""

    stock_class: Any = nn.Module

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if LayoutBase in cls.__bases__[1:]:
            cls.stock_class = cls.__bases__[0]
            if not hasattr(cls, "conversion_mapping"):
                # Accelerate, FSDP and DeepSpeed look a module's class up by its name.
                cls.__name__ = cls.stock_class.__name__

    def __setattr__(self, name: str, value: Any) -> None:
        """The loader binds the kernel to each instance, which a shallow copy would then run.

        The class has the same `forward`, so the binding is dropped.
        """
        if name == "forward" and _is_own_kernel(self, value):
            self.__dict__.pop(name, None)
        else:
            super().__setattr__(name, value)


def _is_own_kernel(layout: Any, method: Any) -> bool:
    if getattr(method, "__self__", None) is not layout:
        return False
    own = inspect.getattr_static(type(layout), "forward")
    forward = inspect.unwrap(own)
    is_ours = getattr(method, "__globals__", None) is forward.__globals__
    return method.__func__ is own or (is_ours and inspect.unwrap(method.__func__) is forward)


def own_output_recorders(layout: nn.Module) -> None:
    """Give the model that comes to hold `layout` its own table for `output_hidden_states`.

    Transformers is about to write our classes into the one that all models of its class share.
    """
    for_each_model(layout, copy_output_recorders)


def copy_output_recorders(model: Any) -> None:
    if "_can_record_outputs" not in vars(model):
        model._can_record_outputs = copy.deepcopy(model._can_record_outputs)
        for entry in (model._can_record_outputs or {}).values():
            for recorder in entry if isinstance(entry, list) else [entry]:
                if type(getattr(recorder, "target_class", None)) is tuple:
                    recorder.target_class = _Classes(recorder.target_class)


class _Classes(tuple):
    """A recorder may name several classes, but patching asks each recorder for one `__name__`."""

    __name__ = ""
