"""Telling a library's own functions from those that someone has put in their place.

A function may have been replaced before this package was imported, so there is no original to
compare it with. It is judged by the file that its code came from, which `functools.wraps` can't
disguise.
"""

import ast
import functools
import hashlib
import inspect
import sys
import textwrap
from itertools import repeat
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Optional

import torch
from torch import nn

PACKAGE = __name__.rsplit(".", 2)[0]
_LIBRARIES = ("torch", "transformers", "transformers_modules", "kernels", PACKAGE.split(".")[0])
_PLUMBING = ("transformers.utils", "transformers.integrations.hub_kernels")  # no model's maths
# Functions that a library keeps under another name than it defined them with.
_ALIASES = {
    "_apply_gate": "_default_apply_gate",
    "gelu": "GELUActivation.forward",
    "logsigmoid": "log_sigmoid",
    "threshold": "_threshold",
}

Place = tuple[Any, str]  # a class or a module, and the name of a function in it


class Code(NamedTuple):
    """Some functions and all that they call, as they were found."""

    owners: tuple[Any, ...]
    names: tuple[str, ...]
    functions: list[Any]
    methods: tuple[str, ...]  # those of `names` that an instance could override
    replaced: Optional[str]  # the first that isn't the library's own

    def is_current(self) -> bool:
        return [*map(getattr, self.owners, self.names, repeat(None))] == self.functions


_found: dict[tuple[Any, tuple[str, ...]], Code] = {}


def code_of(owner: Any, names: tuple[str, ...]) -> Code:
    """What runs now for these methods of a class, or these functions of a module."""
    code = _found.get((owner, names))
    if code is None or not code.is_current():
        code = _found[owner, names] = _follow(owner, names)
    return code


def traced_code_of(owner: Any, names: tuple[str, ...]) -> tuple[tuple[str, ...], Optional[str]]:
    """`code_of`'s `methods` and `replaced`, in a way that `torch.compile` can trace."""
    methods, replaced, paths = _as_constants(owner, names)
    for module, *path in paths:  # reading each function makes the compiled code guard on it
        if functools.reduce(getattr, path, sys.modules[module]) is None:
            replaced = path[-1]
    return methods, replaced


@torch.compiler.assume_constant_result
def _as_constants(owner: Any, names: tuple[str, ...]) -> tuple:
    code = code_of(owner, names)
    paths: list[tuple[str, ...]] = []
    for place, name in zip(code.owners, code.names):
        path = (place.__module__, place.__qualname__) if isinstance(place, type) else ()
        if not path:
            paths.append((place.__name__, name))
        elif getattr(sys.modules.get(path[0]), path[1], None) is place:  # not a local class
            paths.append((*path, name))
    return code.methods, code.replaced, tuple(paths)


def _follow(root: Any, entries: tuple[str, ...]) -> Code:
    places = [place for name in entries for place in _definitions(root, name)]
    replaced = None
    for owner, name in places:  # which grows
        layers = _unwrapped(getattr(owner, name))
        if not _is_original(layers, owner, name):
            replaced = replaced or f"{owner.__name__}.{name}"
        elif _is_worth_reading(layers[-1]):
            places += [place for place in _calls(layers[-1], root) if place not in places]
    owners, names = zip(*places)
    methods = tuple(name for owner, name in places if owner is root and name != "forward")
    return Code(owners, names, [*map(getattr, owners, names)], methods, replaced)


def _definitions(owner: Any, name: str) -> list[Place]:
    """With those in its base classes, which `super()` or a Layout's stock class would run."""
    bases = [base for base in getattr(owner, "__mro__", ())[1:] if base not in nn.Module.__mro__]
    return [(owner, name), *((base, name) for base in bases if name in vars(base))]


def _is_worth_reading(function: Any) -> bool:
    """The model's code is, and the `forward` of one of torch's modules."""
    home = home_of(function)
    is_models = home.startswith("transformers") and not home.startswith(_PLUMBING)
    return is_models or (home.startswith("torch.") and function.__name__ == "forward")


def _calls(function: Any, root: Any) -> dict[Place, None]:
    """The functions that its source names: methods, globals, and those of torch and of tensors."""
    found = []
    for node in ast.walk(ast.Module(_body(function), [])):
        if isinstance(node, ast.Name):
            found.append((sys.modules[home_of(function)], node.id))
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner == "self" or owner.startswith("super("):
                found += _definitions(root, node.attr)
            else:
                found.append((_owner_named(owner, function), node.attr))
    return {place: None for place in found if _is_function(getattr(*place, None))}


def _owner_named(dotted: str, function: Any) -> Any:
    """The module or class of a library with that name. Any local value is taken for a tensor."""
    first, *rest = dotted.split(".")
    if first not in function.__globals__:
        return torch.Tensor
    owner = functools.reduce(lambda o, n: getattr(o, n, None), rest, function.__globals__[first])
    if isinstance(owner, ModuleType):
        is_watched = owner in (torch, nn.functional) or owner.__name__.startswith("transformers")
        return owner if is_watched else None
    return owner if isinstance(owner, type) and issubclass(owner, nn.Module) else None


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type) and type(value).__module__ != "typing"


def _unwrapped(function: Any) -> list[Any]:
    """The function's wrappers, outermost first, and then the function itself."""
    if isinstance(function, nn.Module):
        function = type(function).forward
    function = function.__func__ if inspect.ismethod(function) else function
    inner = getattr(function, "__wrapped__", None)
    if inner is None and home_of(function).startswith("kernels."):  # a function, made a module
        inner = inspect.getclosurevars(function).nonlocals.get("func")
    return [function] if inner is None else [function, *_unwrapped(inner)]


def _is_original(layers: list[Any], owner: Any, name: str) -> bool:
    """Whether the function is a library's, and was written to be this one."""
    function, home = layers[-1], home_of(layers[-1])
    if not _are_from_libraries(layers):
        return False
    if home.startswith(PACKAGE):  # a Layout's method
        return True
    if function.__name__ != name:
        is_as_module = home_of(layers[0]).startswith("kernels.") and owner.__name__ == "Func"
        return is_as_module or function.__qualname__ == _ALIASES.get(name)
    if isinstance(owner, ModuleType):  # one model's function in place of another's isn't
        is_same_model = home.split(".")[:3] == owner.__name__.split(".")[:3]
        return is_same_model or not home.startswith("transformers.models.")
    homes = [(cls.__module__, f"{cls.__qualname__}.{name}") for cls in owner.__mro__]
    return owner is torch.Tensor or (home, function.__qualname__) in homes


def _are_from_libraries(layers: list[Any]) -> bool:
    *wrappers, function = homes = [home_of(layer).partition(".")[0] for layer in layers]
    # Anyone can wrap a function in `torch.no_grad()`, so its source has to show the decorator.
    if "torch" in wrappers and function != "torch" and "@torch." not in _source(layers[-1]):
        return False
    return all(home in _LIBRARIES for home in homes)


def home_of(function: Any) -> str:
    """The name of the module whose file defines it. Empty if there is none."""
    if type(function) is FunctionType:
        scope = function.__globals__
        return scope["__name__"] if function.__code__.co_filename == scope.get("__file__") else ""
    if type(function) is type(functools.cache(len)):
        return home_of(function.__wrapped__)
    is_builtin = type(function) in (type(torch.rsqrt), type(torch.Tensor.rsqrt))
    return "torch" if is_builtin else ""


def function_name(function: Any) -> Optional[str]:
    """The name of a library's function, with any arguments that it is bound to. Otherwise None."""
    if isinstance(function, functools.partial):
        bound = [f"{value}" for value in function.args]
        bound += [f"{name}={value}" for name, value in function.keywords.items()]
        name = function_name(function.func)
        return name and f"{name}({', '.join(bound)})"
    return _constant_name(function.__func__ if inspect.ismethod(function) else function)


@torch.compiler.assume_constant_result
def _constant_name(function: Any) -> Optional[str]:
    return _name_in_library(function)


@functools.lru_cache(maxsize=256)
def _name_in_library(function: Any) -> Optional[str]:
    layers = _unwrapped(function)
    return layers[-1].__name__ if _are_from_libraries(layers) else None


@torch.compiler.assume_constant_result
def is_copy_current(cls: Any, copied: str) -> bool:
    """Whether `cls.forward` has the `fingerprint` that it had when `layers.py` copied it."""
    return fingerprint(cls.forward) in (copied, None)


@functools.cache
def fingerprint(function: Any) -> Optional[str]:
    """A hash of what the function does, or None if its source isn't installed.

    Comments, layout, the docstring, annotations and the version of Python don't change it.
    """
    function = inspect.unwrap(function)
    if not _source(function):
        return None
    outline = _outline([_definition(function).args, _body(function)])
    return hashlib.sha256(ascii(outline).encode()).hexdigest()[:12]


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    # Newer versions of Python add fields, which are empty in older code.
    fields = [field for field in ast.iter_fields(node) if field[1] not in (None, [])]
    kept = [(name, _outline(value)) for name, value in fields if name != "annotation"]
    return type(node).__name__, kept


def _body(function: Any) -> list[ast.stmt]:
    """Without the docstring."""
    if not _source(function):
        return []
    definition = _definition(function)
    return definition.body[ast.get_docstring(definition) is not None :]


def _definition(function: Any) -> ast.FunctionDef:
    tree = ast.parse("if 1:\n" + textwrap.indent(_source(function), " "))
    return next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))


@functools.cache
def _source(function: Any) -> str:
    try:
        return "" if function.__name__ == "<lambda>" else inspect.getsource(function)
    except (OSError, TypeError):
        return ""
