"""What a graph takes for granted. A replay runs no Python, and reads weights by their address."""

import inspect
import sys
from collections.abc import Iterable
from enum import Enum
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .._support.own_code import is_known_file, is_own
from .._support.runtime import PLAIN, is_dispatch_observed, is_transforming
from .._support.stock import is_intercepted
from .._support.stock_code import PACKAGE, code_of, home_of
from .graph import Uncapturable

SCALARS = {type(None), bool, int, float, str, torch.dtype, torch.device}
# Their modules and wrappers keep no state but their attributes, which are watched.
_LIBRARIES = {"peft", "bitsandbytes", "compressed_tensors", "trl", "kernels"}
_WRAPPERS = ("torch.amp.", "accelerate.utils.operations", "transformers.utils.")
# These hooks do nothing in a step that computes no gradient, and returns only logits.
_IDLE_HOOKS = ("transformers.utils.output_capturing", ".loss.hooks")
# Of a module's own tables, a step reads only its children, its tensors and its forward hooks.
_UNUSED = {name for name, value in vars(nn.Module()).items() if isinstance(value, (dict, set))}
_UNUSED -= {"_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks"}


class Watch:
    """Everything in Python that decides what the model's step does, as it is now.

    `settings` compare equal while a graph stays right, and keep no module or weight alive.
    Raises `Uncapturable` if the step would run code that has to run each time, such as a hook.
    """

    def __init__(self, model: Any) -> None:
        if torch.compiler.is_compiling() or is_transforming() or is_dispatch_observed():
            raise Uncapturable("it is being traced")
        if is_intercepted():
            raise Uncapturable("a torch function mode is active")
        self.device, self.seen = model.device, set[int]()
        self.tables: list[Any] = []  # the dicts, lists and sets that were read
        self.tensors: list[Tensor] = []
        modules = [*model.modules()]
        hooks = every_module._global_forward_hooks, every_module._global_forward_pre_hooks
        _require_idle(hooks)
        for module in modules:
            _require_plain(module)
        # One flat list: thousands of nested ones would keep the garbage collector busy.
        self.settings: list[Any] = [_modes(self.device), _chosen_code(model)]
        self.settings += self._globals(dict.fromkeys(type(m).__module__ for m in modules))
        self.settings += map(_code, dict.fromkeys(map(type, modules)))
        for module in modules:
            self.settings.append(type(module))
            self._read(vars(module))
        self.trains = any(module.training for module in modules)
        self.empty = [table for table in (*self.tables, *hooks) if not table]
        self.tables = [*filter(None, (*self.tables, *hooks))]
        self.copies = [table.copy() for table in self.tables]
        self.addresses = [*map(Tensor.data_ptr, self.tensors)]

    def holds(self) -> bool:
        """Whether nothing has changed since. It is much quicker than a new `Watch`."""
        try:
            is_same = self.tables == self.copies and not any(self.empty)
        except (RuntimeError, ValueError):  # an attribute has become another tensor or array
            return False
        return is_same and [*map(Tensor.data_ptr, self.tensors)] == self.addresses

    def _read(self, value: Any) -> None:
        if isinstance(value, (dict, list, set, tuple)):
            if not isinstance(value, tuple):
                self.tables.append(value)
            self.settings.append(len(value))
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                if type(item) in SCALARS:
                    self.settings += (name, item)
                elif name not in _UNUSED:
                    self.settings.append(name)
                    self._read(item)
        elif isinstance(value, Tensor):
            self._read_tensor(value)
        elif isinstance(value, nn.Module):
            self.settings.append(type(value))
        elif _holds_settings(value) and id(value) not in self.seen:
            self.seen.add(id(value))
            self._read(vars(value))
        elif inspect.isfunction(function := getattr(value, "__func__", value)):
            self.settings.append(function.__code__)
        else:
            is_constant = inspect.isbuiltin(value) or isinstance(value, Enum)
            self.settings.append(value if is_constant else type(value))

    def _read_tensor(self, tensor: Tensor) -> None:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise Uncapturable(f"it has a weight that is a {type(tensor).__name__}")
        if tensor.device == self.device:
            self.tensors.append(tensor)
            self.settings += (tensor.data_ptr(), tensor.dtype, *tensor.shape, *tensor.stride())
        elif tensor.numel() > 1:
            raise Uncapturable("its tensors are on several devices")
        else:
            self.settings.append(tensor.tolist())  # a graph holds this as a number
        if type(tensor) not in PLAIN:
            self._read(vars(tensor))  # such as a quantised weight's scales

    def _globals(self, of_classes: Iterable[str]) -> list[Any]:
        """The package's owner may have edited it to read one, and a model's own code may too."""
        homes = [name for name in [*sys.modules] if name.startswith(PACKAGE)]
        tables = [vars(sys.modules[name]) for name in (*homes, *filter(is_own, of_classes))]
        self.tables += tables
        return [pair for table in tables for pair in table.items() if type(pair[1]) in SCALARS]


def _holds_settings(value: Any) -> bool:
    """A model's config does, and the state of a quantised weight."""
    kind = type(value)
    return hasattr(kind, "sub_configs") or kind.__module__.startswith("bitsandbytes.")


def _modes(device: torch.device) -> tuple:
    backends = torch.backends.cuda
    return (
        torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type),
        backends.matmul.fp32_precision,
        (backends.flash_sdp_enabled(), backends.math_sdp_enabled()),
        (backends.mem_efficient_sdp_enabled(), backends.cudnn_sdp_enabled()),
        torch.are_deterministic_algorithms_enabled(),
    )


def _require_plain(module: nn.Module) -> None:
    state = vars(module)
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:
        _require_idle((state["_forward_hooks"], state["_forward_pre_hooks"]))
    if state.get("_compiled_call_impl") is not None:
        raise Uncapturable(f"{type(module).__name__} is compiled")
    if "forward" in state and not _is_from_a_library(state["forward"], type(module)):
        raise Uncapturable(f"the forward of a {type(module).__name__} has been replaced")


def _require_idle(tables: tuple[dict, dict]) -> None:
    for hook in chain(*(table.values() for table in tables)):
        is_for_gradients = getattr(hook, "__name__", "").startswith("make_inputs_require_grad")
        if not (is_for_gradients or home_of(hook).endswith(_IDLE_HOOKS)):
            raise Uncapturable("it has a forward hook")


def _is_from_a_library(forward: Any, cls: type) -> bool:
    """Accelerate wraps a model's forward for mixed precision, and the loader binds kernels."""
    function = getattr(forward, "__func__", forward)
    if function is cls.forward:  # type: ignore[attr-defined]
        return True
    home = home_of(function) or type(function).__module__
    if home.startswith(_WRAPPERS) and hasattr(function, "__wrapped__"):
        return _is_from_a_library(function.__wrapped__, cls)
    return _is_known(home)


def _is_known(home: str) -> bool:
    top = home.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None)
    is_kernel = file is not None and Path(file).with_name("metadata.json").exists()
    return top in _LIBRARIES or is_kernel or top == PACKAGE.partition(".")[0]


def _code(cls: Any) -> Any:
    """The functions behind a class's forward, if they are a library's own."""
    if cls.forward is nn.Module.forward:  # it only holds others
        return None
    home = home_of(inspect.unwrap(cls.forward))
    if not home.startswith(("torch.", "transformers.", PACKAGE)) and not is_known_file(home):
        if not _is_known(home):
            raise Uncapturable(f"{cls.__name__} has code from outside the libraries")
        return cls.forward
    return _own_code(cls, "forward")


def _chosen_code(model: Any) -> list[Any]:
    """The functions that the config picks from Transformers' tables.

    Flash attention counts the tokens on the host, and takes no mask for the spare room.
    """
    config = model.config.get_text_config(decoder=True)
    attention, experts = config._attn_implementation, config._experts_implementation
    if attention not in ("sdpa", "eager", None):
        raise Uncapturable(f"its attention is {attention}")
    functions = ALL_ATTENTION_FUNCTIONS.get(attention), ALL_EXPERTS_FUNCTIONS.get(experts)
    for function in filter(None, functions):
        if not home_of(function).startswith("transformers."):
            raise Uncapturable("its function for attention or experts has been replaced")
    return [_own_code(sys.modules[home_of(f)], f.__name__) for f in filter(None, functions)]


def _own_code(owner: Any, name: str) -> Any:
    code = code_of(owner, (name,))
    if code.replaced:
        raise Uncapturable(f"{code.replaced} has been replaced")
    return code.functions
