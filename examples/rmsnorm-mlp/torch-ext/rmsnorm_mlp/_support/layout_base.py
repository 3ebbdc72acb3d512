"""What every Layout needs, to pass for the stock module that it replaces."""

import inspect
from typing import Any

from torch import nn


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
