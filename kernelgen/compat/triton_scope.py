"""Running Triton's interpreter for a while, in a process that didn't start with it on."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any
from unittest.mock import patch


@contextmanager
def told_to_packages(*, interpret: bool) -> Iterator[None]:
    """Set TRITON_INTERPRET for the packages that are imported in the block, but not for Triton.

    Under that variable Triton defines functions, its own `tl.sum` among them, that can never be
    compiled afterwards.
    """
    import triton

    knobs = triton.knobs.runtime
    with (
        patch.dict(vars(knobs), interpret=knobs.interpret),
        patch.dict(os.environ, TRITON_INTERPRET=str(int(interpret))),
    ):
        yield


@contextmanager
def interpreting() -> Iterator[None]:
    """Interpret every launch in the block, and leave Triton able to compile afterwards."""
    import triton
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    interpreted = cache(InterpretedFunction)

    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return interpreted(kernel.fn).run(*args, **kwargs)

    def call(helper: Any, /, *args: Any, **kwargs: Any) -> Any:
        return interpreted(helper.fn)(*args, **kwargs)

    with ExitStack() as stack:
        # The interpreter patches these at each call of a helper, and doesn't undo all of it.
        classes = [cls for cls in vars(tl.core).values() if _is_class_of(cls, tl.core)]
        for namespace in (tl, tl.core, tl.math, *classes):
            stack.callback(_restore, namespace, dict(vars(namespace)))
        stack.enter_context(told_to_packages(interpret=True))
        stack.enter_context(patch.multiple(triton.JITFunction, run=run, __call__=call))
        yield


def _is_class_of(thing: object, module: Any) -> bool:
    return isinstance(thing, type) and thing.__module__ == module.__name__


def _restore(namespace: object, before: dict[str, Any]) -> None:
    for name in vars(namespace).keys() - before.keys():
        if not isinstance(vars(namespace)[name], ModuleType):  # a submodule stays imported
            delattr(namespace, name)
    for name, value in before.items():
        if vars(namespace).get(name) is not value:
            setattr(namespace, name, value)
