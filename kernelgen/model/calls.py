"""Watching a twin run, to learn which module feeds which."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from .twin import Twin, run


@dataclass(frozen=True, eq=False)
class Call:
    """One call of a module. Its tensors are the model's own objects, so `is` links two calls.

    A model that adds its residual in place may have changed their values since.
    """

    path: str
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


def watch(twin: Twin, media: bool = True) -> tuple[Call, ...]:
    """Every module call of one forward pass, in the order that they began."""
    calls: list[Call] = []
    running: list[int] = []

    def begin(path: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        running.append(len(calls))
        calls.append(Call(path, module, args, dict(kwargs), None))

    def end(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        index = running.pop()
        calls[index] = replace(calls[index], output=output)

    with ExitStack() as hooks:
        for path, module in twin.model.named_modules():
            before = partial(begin, path)
            hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(end, always_call=True))
        run(twin, media)
    return tuple(calls)
