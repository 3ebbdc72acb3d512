"""When a kernel may stand in for stock code: one description, `Stock`, and one test, `is_stock`.

The test runs at every call. If it fails, the stock code runs, with whatever has been done to it.
"""

import functools
import sys
import types
from collections.abc import Iterable, Mapping
from typing import Any, Callable, NamedTuple, Optional, Union

import torch
from torch import nn
from torch._C import _get_function_stack_at, _len_torch_function_stack
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from .assumptions import other_setting, settings_of
from .runtime import fall_back, recording
from .stock_code import code_of, is_copy_current, traced_code_of


class Stock(NamedTuple):
    """What a kernel takes for granted about a module or a function whose work it does.

    It always takes for granted that nobody has replaced the code, or any function that the code
    calls. A module that it doesn't call must also have no hooks, and only plain parameters.
    """

    # A class or its name, or a function's dotted name. None for any class of a library.
    kind: Union[type, str, None] = None
    settings: Mapping[str, Any] = {}  # by dotted path, as `require_values` takes them
    skips: Mapping[str, "Stock"] = {}  # the children that the kernel doesn't call
    methods: tuple[str, ...] = ("forward",)  # those that the kernel stands in for
    copied: Optional[str] = None  # the `fingerprint` of `forward`, if layers.py holds a copy
    hooks: tuple[Callable, ...] = ()  # the package's own, which it allows for
    code: Any = None  # for a class of no library's, the `Watched` that knows its code


def as_built(module: nn.Module, names: Iterable[str]) -> dict[str, Stock]:
    """For `Stock.skips`: these children, and theirs, keep the class and settings that they have.

    One whose code is replaced now never passes: what a Layout learns by running it won't last.
    """
    skips = {}
    for name in names:
        if (child := getattr(module, name, None)) is not None:  # some layers may lack it
            kind = type(child) if has_own_code(type(child)) else "no class"
            skips[name] = Stock(kind, settings_of(child), as_built(child, child._modules))
    return skips


def is_stock(thing: Any, stock: Stock, *, is_running: bool = False) -> bool:
    """Whether a kernel may do the work of `thing`, a module or a function.

    `is_running` says that the kernel is the module's own `forward`, so its hooks have had their
    turn. A hooked or replaced child is ordinary. Any other difference warns once.
    """
    kind, settings, skips, methods, copied, hooks, code = stock
    if _len_torch_function_stack() and is_intercepted():
        return fall_back("a torch function mode is active")
    if not isinstance(thing, nn.Module):
        return isinstance(kind, str) and _is_the_function(thing, kind)
    cls, state = type(thing), thing.__dict__
    if not (kind is cls or kind is None or kind == stock_class(thing).__name__):
        return False
    if is_switched_off(state):
        return False
    if not is_running and not is_bare(thing, state, hooks):
        return False
    if code is not None:
        if path := code.changed_path(thing):
            return fall_back(f"{cls.__name__}.{path} has changed since this package was made")
    elif not has_own_code(cls, methods, state):
        return False
    if "stock_class" in state and not has_own_code(state["stock_class"], methods, state):
        return False
    if copied and not is_copy_current(stock_class(thing), copied):
        return fall_back(f"{cls.__name__}.forward has changed since this package copied it")
    if settings and (difference := other_setting(thing, settings)):
        return fall_back(f"the kernel was written for {difference}")
    for name, skipped in skips.items():
        if not is_stock(state[name] if name in state else thing._modules.get(name), skipped):
            return False
    return True


def stands_in(stock: Optional[Stock] = None) -> Callable[[Callable], Callable]:
    """Decorates a kernel's `forward`. Unless `is_stock`, the stock `forward` runs in its place.

    Without an argument, the description is the Layout's `self.stock`. A Layout that has moved
    weights needs a method `as_stock`, which gives a module with the stock names.
    """

    def decorate(forward: Callable) -> Callable:
        @functools.wraps(forward)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            if "forward" in self.__dict__ and not is_dynamo_compiling():
                self = _called_module(self)
            if is_stock(self, stock or self.stock, is_running=True):
                return forward(self, *args, **kwargs)
            module = self.as_stock() if hasattr(type(self), "as_stock") else self
            if module is None:  # no model holds this Layout, so there is no stock code
                return forward(self, *args, **kwargs)
            return getattr(stock_class(module), forward.__name__)(module, *args, **kwargs)

        vars(call)["kernel"] = call  # a wrapper gets a copy of this, but isn't the same function
        vars(call)["stock"] = stock
        return call

    return decorate


def has_own_code(owner: Any, names: tuple[str, ...] = ("forward",), instance: Any = ()) -> bool:
    """Whether nobody has replaced these functions of a class or a module, nor any that they call.

    `instance` has the attributes of an instance, which may override a method.
    """
    if is_dynamo_compiling():
        methods, replaced = traced_code_of(owner, names)
    else:
        code = code_of(owner, names)
        methods, replaced = code.methods, code.replaced
    for name in methods:
        if name in instance:
            replaced = f"{owner.__name__}.{name}"
    return not replaced or fall_back(f"{replaced} has been replaced")


def is_switched_off(state: dict[str, Any]) -> bool:
    """Whether the module with these attributes is in a model whose `use_kernels` is False."""
    return "_switch" in state and "forward" not in state["_switch"].__dict__


def stock_class(module: Any) -> Any:
    """The class that a Layout was built in place of, or any other module's own."""
    return module.stock_class if hasattr(type(module), "stock_class") else type(module)


def is_intercepted() -> bool:
    """Whether a `TorchFunctionMode` may change what torch's functions do."""
    for index in range(_len_torch_function_stack()):
        mode = _get_function_stack_at(index)
        if not isinstance(mode, DeviceContext) and mode is not recording.recorder:
            return True
    return False


def _is_the_function(function: Any, dotted: str) -> bool:
    home, _, name = dotted.rpartition(".")
    if home not in sys.modules or function is not getattr(sys.modules[home], name, None):
        return False
    return has_own_code(sys.modules[home], (name,))


def is_bare(module: Any, state: dict[str, Any], allowed: tuple = ()) -> bool:
    """Whether a call would run only its class's `forward`, on weights that a kernel can read."""
    for weight in state["_parameters"].values():  # a sharded or quantised one has another class
        if weight is not None and type(weight) is not nn.Parameter:
            return False
    return runs_only_forward(module, state, allowed)


def runs_only_forward(module: Any, state: dict[str, Any], allowed: tuple = ()) -> bool:
    before, after = state["_forward_pre_hooks"], state["_forward_hooks"]
    return not (
        state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
        or (before and not _are_idle(before, allowed))
        or (after and not _are_idle(after, allowed))
        or ("forward" in state and not _is_own_forward(module))
    )


def _is_own_forward(module: Any) -> bool:
    """Whether the `forward` on the instance is its class's, or a kernel that the loader bound."""
    forward, own = module.forward, module.__class__.forward
    if not isinstance(forward, types.MethodType) or forward.__self__ is not module:
        return False
    function = forward.__func__
    return function is own or getattr(function, "kernel", None) is function


def _are_idle(hooks: Mapping[int, Any], allowed: tuple) -> bool:
    return all(hook in allowed or _is_idle_recorder(hook) for hook in hooks.values())


def _is_idle_recorder(hook: Any) -> bool:
    """Whether it is Transformers' hook for an output that this call hasn't asked for.

    One call with `output_hidden_states` leaves those on every attention for good. With gradients
    they count as any other hook, since a checkpointed layer must take the same path twice.
    """
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if getattr(hook, "__module__", None) != "transformers.utils.output_capturing":
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or ()))
    collector = hook.__globals__.get("_active_collector")
    if not collector or "key" not in cells:
        return False
    return cells["key"].cell_contents not in (collector.get() or ())


def _called_module(module: Any) -> Any:
    """The module that is being called, which is a shallow copy of `module` or `module` itself.

    The loader binds a stateless kernel to its module, and a `DataParallel` replica inherits that
    binding. Only the frame of `nn.Module.__call__` still knows the replica.
    """
    called, bound = sys._getframe(2).f_locals.get("self"), module.forward
    is_copy = type(called) is type(module) and vars(called).get("forward") is bound
    return called if is_copy else module
