"""Triton's interpreter, made to record launches and to refuse an access out of bounds.

Every private name of Triton that the checks need is in this file.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from .tensors import map_tensors
from .verdict import Skipped, root_cause


class OutOfBounds(IndexError):
    """On a GPU this reads rubbish, or overwrites another tensor, without a word."""

    likely_cause = "a mask is missing or too wide, or an offset is wrong."


@dataclass(frozen=True)
class Launch:
    module: str
    name: str
    args: tuple[Any, ...]  # with each tensor replaced by an empty one of its dtype
    kwargs: dict[str, Any]


class Interpreter:
    def __init__(self) -> None:
        self.launches: list[Launch] = []
        self._dry = False
        self._extents: list[tuple[int, int]] | None = None

    @contextmanager
    def dry(self) -> Iterator[list[Launch]]:
        """Record the block's launches apart, and run none of them."""
        with patch.multiple(self, launches=[], _dry=True):
            yield self.launches

    @contextmanager
    def installed(self) -> Iterator[None]:
        from triton.runtime import autotuner, interpreter

        function, builder = interpreter.InterpretedFunction, interpreter.InterpreterBuilder
        run, load, store = function.run, builder.create_masked_load, builder.create_masked_store
        dot, patch_language = builder.create_dot, interpreter._patch_lang
        patched: dict[int, Any] = {}
        # Its overflow tests cost a quarter of the time, and outside debug mode nothing reads them.
        options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)

        def recorded_run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
            empty = map_tensors(lambda t: torch.empty(0, dtype=t.dtype), (args, kwargs))
            self.launches.append(Launch(kernel.fn.__module__, kernel.fn.__name__, *empty))
            if self._dry:
                return None
            self._extents = _extents([*args, *kwargs.values()])
            patched.clear()
            try:
                return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
            except interpreter.InterpreterError as error:
                if isinstance(cause := root_cause(error), NotImplementedError):
                    raise Skipped(f"It needs a GPU: the interpreter says {cause}.") from None
                raise

        def patch_language_once(fn: Any) -> Any:
            # Triton patches its language again at each call of a helper such as `tl.sum`, which
            # is most of the interpreter's time. Once a launch and a file is enough.
            if id(fn.__globals__) not in patched:
                patched[id(fn.__globals__)] = patch_language(fn)
            return patched[id(fn.__globals__)]

        def guarded_load(this: Any, pointers: Any, mask: Any, *rest: Any, **more: Any) -> Any:
            self._guard("tl.load", pointers, mask)
            return load(this, pointers, mask, *rest, **more)

        def guarded_store(this: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
            self._guard("tl.store", pointers, mask)
            return store(this, pointers, value, mask, *rest)

        def faithful_dot(this: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
            if a.data.dtype == np.float32 and precision.name == "TF32":
                a, b = (type(x)(_as_tf32(x.data), x.dtype) for x in (a, b))
            return dot(this, a, b, total, precision, *rest)

        with ExitStack() as patches:
            for owner, name, replacement in [
                *_libdevice_patches(),
                (function, "run", recorded_run),
                (interpreter.interpreter_builder, "options", options),
                (interpreter, "_patch_lang", patch_language_once),
                (builder, "create_masked_load", guarded_load),
                (builder, "create_masked_store", guarded_store),
                (builder, "create_dot", faithful_dot),
                # Nothing can be timed here, so every config ties and the first one wins.
                (autotuner.Autotuner, "_bench", lambda *args, **kwargs: [0.0] * 3),
            ]:
                patches.enter_context(patch.object(owner, name, replacement))
            yield

    def _guard(self, access: str, pointers: Any, mask: Any) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if self._extents is None or not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if any(start <= low and high < end for start, end in self._extents):
            return
        for start, end in self._extents:
            addresses = addresses[(addresses < start) | (addresses >= end)]
        if addresses.size:
            raise OutOfBounds(f"{access} reaches {addresses.size} elements outside its tensor")


def _extents(arguments: list[Any]) -> list[tuple[int, int]] | None:
    """The memory that a launch may touch. None if an argument could be a table of addresses."""
    extents = []
    for argument in arguments:
        for item in argument if isinstance(argument, tuple) else [argument]:
            tensor = getattr(item, "base", item)  # of a descriptor
            if isinstance(tensor, torch.Tensor):
                if tensor.dtype in (torch.int64, torch.uint64):
                    return None
                storage = tensor.untyped_storage()
                extents.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    return extents


def _libdevice_patches() -> Iterator[tuple[Any, str, Any]]:
    """The interpreter has no libdevice: its functions return None. PyTorch has most of them."""
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as cuda_libdevice

    for module in (libdevice, cuda_libdevice):
        for name, member in vars(module).items():
            if inspect.isfunction(member) and not name.startswith("_"):
                yield module, name, partial(_as_libdevice, name)


def _as_libdevice(name: str, x: Any, *others: Any) -> Any:
    plain = re.sub(r"^fast_(.*)f$", r"\1", name).removesuffix("_rn")
    if not (hasattr(torch, plain) and hasattr(x, "handle")):
        raise NotImplementedError(f"it has no libdevice.{name}")
    values = [
        getattr(getattr(a, "handle", a), "data", getattr(a, "value", a)) for a in (x, *others)
    ]
    result = getattr(torch, plain)(*map(torch.tensor, values))
    if not result.is_floating_point() or result.shape != x.handle.data.shape:
        raise NotImplementedError(f"it has no libdevice.{name}")
    return type(x)(
        type(x.handle)(result.numpy().astype(x.handle.data.dtype), x.handle.dtype), x.type
    )


def _as_tf32(values: np.ndarray) -> np.ndarray:
    """What a GPU's `tl.dot` makes of float32 by default: ten bits of mantissa."""
    return (np.ascontiguousarray(values).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
