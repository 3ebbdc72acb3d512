"""The private names of Triton: its interpreter, and the way into its compiler.

Triton is imported inside each function: it reads TRITON_INTERPRET on import, and exists only on
Linux.
"""

import inspect
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib import import_module, util
from typing import Any
from unittest.mock import patch

import numpy as np
import torch


@cache
def speed_up_interpreter() -> None:
    """Make the interpreter several times faster, with the same results, for this whole process.

    Call it once TRITON_INTERPRET is set. Later calls do nothing, and neither does a call on a
    machine without Triton. It also lets the interpreter of Triton 3.6 run under NumPy 2.4.
    """
    if util.find_spec("triton") is None:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    from .triton_tapes import Programs, is_true, value_of

    launch, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patch_tensor, numpy_dtype = interpreter._patch_lang_tensor, interpreter._get_np_dtype
    patched: dict[int, Any] = {}
    dtypes: dict[str, Any] = {}

    def patch_language_once(fn: Any) -> Any:
        # Triton patches `triton.language` again on every call of a helper such as `tl.sum`, which
        # takes most of the interpreter's time. Once per launch and source file is enough.
        if id(fn.__globals__) not in patched:
            patched[id(fn.__globals__)] = patch_language(fn)
        return patched[id(fn.__globals__)]

    def patch_builtins(owner: object, *rest: Any) -> None:  # `inspect.getmembers` is slow
        for name, member in list(vars(owner).items()):
            if tl.core.is_builtin(member):
                interpreter._patch_attr(owner, name, member, *rest)

    def launch_from_tape(executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        patched.clear()  # Triton undid its patches when the last launch ended
        executor.fn = Programs(executor.fn)
        return launch(executor, *args, **kwargs)

    def patch_scalars(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        # Triton 3.6's own `__index__` calls `int()` on an array, which NumPy 2.4 refuses.
        scope.set_attr(tensor, "__index__", lambda x: int(value_of(x.handle)))
        scope.set_attr(tensor, "__bool__", lambda x: is_true(x.handle))
        scope.set_attr(tensor, "T", property(lambda x: x.trans()))  # this one reaches the tape

    def cached_numpy_dtype(dtype: Any) -> Any:
        if dtype.name not in dtypes:
            dtypes[dtype.name] = numpy_dtype(dtype)
        return dtypes[dtype.name]

    interpreter._patch_lang = patch_language_once
    interpreter._patch_builtin = patch_builtins
    interpreter._patch_lang_tensor = patch_scalars
    interpreter._get_np_dtype = cached_numpy_dtype
    interpreter.GridExecutor.__call__ = launch_from_tape
    # Integer overflow checks take a quarter of the time, and only debug mode reads their results.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


@contextmanager
def intercepting_launches(on_launch: Callable[..., Any]) -> Iterator[None]:
    """Replace each interpreted launch by `on_launch(python_function, args, kwargs, run)`.

    `run()` does the launch, and has the `grid` among its keywords. An error in the kernel is the
    `__cause__` of what it raises.
    """
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def intercepted(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        launch = partial(run, kernel, *args, grid=grid, warmup=warmup, **kwargs)
        return on_launch(kernel.fn, args, kwargs, launch)

    with patch.object(InterpretedFunction, "run", intercepted):
        yield


@contextmanager
def watching_memory(on_access: Callable[[str, np.ndarray], None]) -> Iterator[None]:
    """Call `on_access("tl.load" or "tl.store", unmasked addresses)` before each such access."""
    from triton.runtime.interpreter import InterpreterBuilder

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def report(access: str, pointers: Any, mask: Any) -> None:
        enabled = np.broadcast_to(mask.data, pointers.data.shape).astype(bool)
        on_access(access, pointers.data[enabled])

    def watched_load(builder: Any, pointers: Any, mask: Any, *rest: Any, **more: Any) -> Any:
        report("tl.load", pointers, mask)
        return load(builder, pointers, mask, *rest, **more)

    def watched_store(builder: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        report("tl.store", pointers, mask)
        return store(builder, pointers, value, mask, *rest)

    with patch.multiple(
        InterpreterBuilder, create_masked_load=watched_load, create_masked_store=watched_store
    ):
        yield


@contextmanager
def emulating_gpu() -> Iterator[None]:
    """Give the interpreter what it lacks of a GPU: libdevice, TF32, sums in a tree, autotuning."""
    from triton.language.extra import libdevice
    from triton.language.extra.cuda import libdevice as cuda_libdevice
    from triton.runtime.autotuner import Autotuner
    from triton.runtime.interpreter import InterpreterBuilder, ReduceOps

    dot = InterpreterBuilder.create_dot

    def tf32_dot(builder: Any, a: Any, b: Any, total: Any, precision: Any, *rest: Any) -> Any:
        if a.data.dtype == np.float32 and precision.name == "TF32":
            a, b = (type(x)(_as_tf32(x.data), x.dtype) for x in (a, b))
        return dot(builder, a, b, total, precision, *rest)

    def sum_in_a_tree(reduction: Any, x: Any) -> Any:
        """NumPy adds in pairs only along contiguous memory. One by one is far less accurate."""
        values, axis = x.handle.data, reduction.axis
        if axis is not None and values.ndim > 1:
            values = np.moveaxis(np.ascontiguousarray(np.moveaxis(values, axis, -1)), -1, axis)
        return reduction.to_tensor(np.sum(values, axis, keepdims=reduction.keep_dims), x.dtype)

    with ExitStack() as patches:
        patches.enter_context(patch.object(InterpreterBuilder, "create_dot", tf32_dot))
        patches.enter_context(patch.object(ReduceOps, "sum", sum_in_a_tree))
        # Nothing can be timed here, so every config ties and the first one wins.
        patches.enter_context(patch.object(Autotuner, "_bench", lambda *_, **__: [0.0] * 3))
        for module in (libdevice, cuda_libdevice):
            for name, member in list(vars(module).items()):
                if inspect.isfunction(member) and not name.startswith("_"):
                    patches.enter_context(patch.object(module, name, partial(_libdevice, name)))
        yield


def _libdevice(name: str, x: Any, *others: Any) -> Any:
    """A libdevice function, computed by PyTorch. The interpreter's own return None."""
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
    """Float32 cut to ten bits of mantissa, as a GPU's `tl.dot` reads it by default."""
    return (np.ascontiguousarray(values).view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def kernel_name(thing: Any) -> tuple[str, str] | None:
    """The module and name of a Triton function. None for anything else."""
    if type(thing).__module__.startswith("triton.runtime") and hasattr(thing, "fn"):
        return thing.fn.__module__, thing.fn.__name__
    return None


@contextmanager
def without_launches() -> Iterator[None]:
    """A launch goes as far as compiling its kernel. The interpreter's does nothing."""
    from triton import JITFunction

    run = JITFunction.run

    def warm_up(kernel: Any, /, *args: Any, warmup: bool, **kwargs: Any) -> Any:
        return run(kernel, *args, warmup=True, **kwargs)

    with patch.object(JITFunction, "run", warm_up), intercepting_launches(lambda *_: None):
        yield


@contextmanager
def before_compiling(ask: Callable[[Any, Callable[[], bytes]], bool]) -> Iterator[None]:
    """Call `ask(key, describe)` for each kernel that isn't in memory, and go on only if it is true.

    With `compile_described(describe())`, another process can put that kernel in the cache on disk.
    """
    from triton import JITFunction

    compile_here = JITFunction._do_compile

    def asking(kernel: Any, key: str, signature: Any, device: Any, *rest: Any) -> Any:
        constants, options, attributes, _ = rest
        target = kernel.device_caches[device][2]
        parts = (kernel, signature, constants, attributes), target, vars(options)
        if not ask((id(kernel), key), partial(_pickled, parts)):
            return None
        return compile_here(kernel, key, signature, device, *rest)

    with patch.object(JITFunction, "_do_compile", asking):
        yield


def _pickled(value: Any) -> bytes:
    """With each Triton function by its name. Empty if that can't be done."""

    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            return (_imported, name) if (name := kernel_name(thing)) else NotImplemented

    try:
        Pickler(file := io.BytesIO()).dump(value)
    except (pickle.PicklingError, AttributeError, TypeError):
        return b""
    return file.getvalue()


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


def compile_described(description: bytes) -> None:
    from triton import compiler

    source, target, options = pickle.loads(description)
    compiler.compile(compiler.ASTSource(*source), target=target, options=options)


def prepare_compiler() -> None:
    """Do once what each process would before its first kernel: a hash of all of Triton."""
    from triton.runtime.cache import triton_key

    triton_key()


def modules_with_kernels(package: str) -> list[str]:
    """Among those of `package` that are imported. Under the interpreter there are none."""
    from triton import JITFunction

    return [
        name
        for name, module in list(sys.modules.items())
        if name.startswith(f"{package}.")
        and any(isinstance(value, JITFunction) for value in vars(module).values())
    ]
