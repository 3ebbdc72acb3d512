"""Finding the class that a Layout was built in place of, if it doesn't extend that class.

A key such as "RMSNorm" matches the norms of many models, and Transformers doesn't say which.
"""

import functools
import sys
from typing import Any, Optional

import torch
from torch import nn

from .holders import Holder, for_each_holder
from .stock_view import stock_view


def find_stock_class(layout: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Call this in the Layout's `__init__`, with its arguments. It sets `stock_class`."""
    layout.stock_arguments = args, kwargs

    def visit(layout: nn.Module, holders: list[Holder]) -> None:
        if "stock_class" not in vars(layout):
            homes = tuple(cls.__module__ for cls in type(holders[-1].module).__mro__)
            if found := _patched_class(layout.__class__, homes):
                layout.stock_class = found

    for_each_holder(layout, visit)


def rebuilt(layout: Any, **attributes: Any) -> Optional[nn.Module]:
    """The stock module for the Layout's arguments, with these weights and settings."""
    if "stock_class" not in vars(layout):
        return None
    args, kwargs = layout.stock_arguments
    with torch.device("meta"):
        return stock_view(layout.stock_class(*args, **kwargs), attributes)


@functools.cache
def _patched_class(layout: type, homes: tuple[str, ...]) -> Optional[type]:
    """While a model is built, the Layout has taken that class's name in one of these modules."""
    classes = [nn.Module]
    for cls in classes:  # which grows
        home = vars(sys.modules[cls.__module__]) if cls.__module__ in homes else {}
        if cls is not layout and home.get(cls.__qualname__) is layout:
            return cls
        classes += cls.__subclasses__()
    return None
