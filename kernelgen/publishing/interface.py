"""A package's public names and signatures, read from its source without running it."""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

# A file of one variant by its path there, or None when it has none.
Reader = Callable[[str], bytes | None]
Module = tuple[str, ...]
# A top-level name's statement, or the module and the name that it stands for.
Definition = ast.stmt | tuple[Module, str]

_FLAGS = {"has_backward": True, "can_torch_compile": False}  # with the loader's defaults
_MAKES_WEIGHTS = re.compile(r"Parameter\w*|Linear|Embedding|Conv\d[dD]|\w*Norm")
_REGISTERS = {"register_parameter", "register_buffer", "add_module"}


class Unreadable(Exception):
    """The interface can't be determined from the source alone."""


@dataclass(frozen=True)
class Argument:
    name: str  # with its leading * or **
    kind: str
    default: str | None = None


@dataclass(frozen=True)
class Signature:
    arguments: tuple[Argument, ...]
    text: str


@dataclass(frozen=True)
class Layer:
    """A kernel's class or its Layout."""

    methods: Mapping[str, Signature]
    parameters: frozenset[str]
    abilities: frozenset[str]
    # For a class that `--from` named: each piece of its code, with the mark of that one's source.
    made_from: frozenset[tuple[str, str]] = frozenset()


@dataclass(frozen=True)
class Interface:
    exports: Mapping[str, Signature | None]  # `__all__`, with the signature of each function
    layers: Mapping[str, Layer]


def read_interface(read: Reader) -> Interface:
    source = _Source(read)
    if not source.module(())[0].body:
        raise Unreadable("it has no __init__.py")
    exports = {name: _signature(source.find((), name)[0]) for name in source.exported()}
    layers = {}
    for name in source.names(("layers",)):
        node, module = source.find(("layers",), name)
        if isinstance(node, ast.ClassDef) and not name.startswith("_"):
            layer = _layer(source, module, node)
            if "forward" in layer.methods or name.endswith("Layout"):
                layers[name] = layer
    return Interface(exports, layers)


class _Source:
    """The modules of a package. Follows imports and aliases from a name to its definition."""

    def __init__(self, read: Reader) -> None:
        self.read = read
        self.module = cache(self._parse)

    def exported(self) -> list[str]:
        names: list[str] = []
        for node in _statements(self.module(())[0]):
            if "__all__" in _assigned(node):
                try:
                    names += ast.literal_eval(node.value)  # type: ignore[attr-defined]
                except ValueError:
                    raise Unreadable("its __all__ isn't a list of literals") from None
        return names

    def names(self, module: Module, inside: tuple[Module, ...] = ()) -> dict[str, Definition]:
        tree, package = self.module(module)
        names: dict[str, Definition] = {}
        for node in _statements(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                home = package[: len(package) - node.level + 1]
                home += tuple(node.module.split(".")) if node.module else ()
                names |= {alias.asname or alias.name: (home, alias.name) for alias in node.names}
                if names.pop("*", None) and home not in inside:
                    names |= {name: (home, name) for name in self.names(home, (*inside, module))}
            elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Name):
                names |= dict.fromkeys(_assigned(node), (module, node.value.id))
            elif isinstance(node, ast.ClassDef | ast.FunctionDef):
                names[node.name] = node
        return names

    def find(self, module: Module, name: str) -> tuple[ast.stmt | None, Module]:
        seen = set()
        found: Definition | None = (module, name)
        while isinstance(found, tuple) and found not in seen:
            seen.add(found)
            module, name = found
            found = self.names(module).get(name)
        return (None if isinstance(found, tuple) else found), module

    def _parse(self, module: Module) -> tuple[ast.Module, Module]:
        """The module's tree, empty if there is none, and the package that it imports from."""
        path, package = "/".join([*module, "__init__.py"]), module
        if (code := self.read(path)) is None and module:
            path, package = "/".join(module) + ".py", module[:-1]
            code = self.read(path)
        try:
            return ast.parse(code or b""), package
        except (SyntaxError, ValueError):
            raise Unreadable(f"its {path} isn't valid Python") from None


def _layer(source: _Source, module: Module, cls: ast.ClassDef) -> Layer:
    members = _members(source, module, cls, ())
    methods = {
        name: signature
        for name in ("__init__", "forward")
        if (signature := _signature(members.get(name)))
    }
    abilities = {
        flag for flag, default in _FLAGS.items() if getattr(members.get(flag), "value", default)
    }
    parameters = _parameters(members["__init__"], cls) if "__init__" in members else ()
    made_from = _made_from(members.get("forward"))
    return Layer(methods, frozenset(parameters), frozenset(abilities), frozenset(made_from))


def _made_from(forward: ast.AST | None) -> Iterator[tuple[str, str]]:
    decorators = getattr(forward, "decorator_list", ())
    for node in (inner for decorator in decorators for inner in ast.walk(decorator)):
        match node:
            case ast.Call(func=ast.Name(id="Watched"), args=[ast.Dict() as table]):
                with suppress(ValueError, AttributeError):
                    marks = ast.literal_eval(table).items()
                    yield from ((path, mark.partition(" ")[0]) for path, mark in marks)


def _members(
    source: _Source, module: Module, cls: ast.ClassDef, inside: tuple[ast.ClassDef, ...]
) -> dict[str, ast.AST]:
    """A class's methods and values, with those it inherits or borrows within the package."""

    def members_of(name: ast.expr) -> dict[str, ast.AST]:
        other, home = source.find(module, ast.unparse(name))
        if isinstance(other, ast.ClassDef) and other not in inside:
            return _members(source, home, other, (*inside, cls))
        return {}

    members: dict[str, ast.AST] = {}
    for base in reversed(cls.bases):
        members |= members_of(base)
    for node in _statements(cls):
        if isinstance(node, ast.FunctionDef):
            members[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            value: ast.AST = node.value
            if isinstance(value, ast.Attribute):  # forward = Kernel.forward
                value = members_of(value.value).get(value.attr, value)
            members |= dict.fromkeys(_assigned(node), value)
    return members


def _parameters(init: ast.AST, cls: ast.ClassDef) -> Iterator[str]:
    """The attributes that hold weights: made or registered as such, or named by a conversion."""
    texts = [node.value for node in ast.walk(cls) if isinstance(node, ast.Constant)]
    paths = [text for text in texts if isinstance(text, str) and re.fullmatch(r"\S+\.\w+", text)]
    converted = {segment for path in paths for segment in path.split(".")}
    for node in ast.walk(init):
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            weights = any(_MAKES_WEIGHTS.fullmatch(_called(n)) for n in ast.walk(node.value))
            for target in _assigned(node):
                owner, _, name = target.partition(".")
                if owner == "self" and "." not in name and (weights or name in converted):
                    yield name
        elif isinstance(node, ast.Call) and _called(node) in _REGISTERS:
            yield from (str(arg.value) for arg in node.args[:1] if isinstance(arg, ast.Constant))


def _signature(node: ast.AST | None) -> Signature | None:
    if not isinstance(node, ast.FunctionDef):
        return None
    given = node.args
    positional = [(arg, "positional") for arg in given.posonlyargs]
    positional += [(arg, "either") for arg in given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    keywords = [(arg, "keyword") for arg in given.kwonlyargs]

    def listed(names: list[tuple[ast.arg, str]], values: list[ast.expr | None]) -> list[Argument]:
        return [
            Argument(arg.arg, kind, ast.unparse(value) if value else None)
            for (arg, kind), value in zip(names, values, strict=True)
        ]

    arguments = [
        *listed(positional, defaults),
        *[Argument("*args", "rest")] * bool(given.vararg),
        *listed(keywords, given.kw_defaults),
        *[Argument("**kwargs", "rest")] * bool(given.kwarg),
    ]
    for arg in ast.walk(given):
        if isinstance(arg, ast.arg):
            arg.annotation = None
    return Signature(tuple(arguments), f"({ast.unparse(given)})")


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """The statements of a scope, with those under `if`, `try` and `with`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.If | ast.Try | ast.ExceptHandler | ast.With):
            yield from _statements(child)
        elif isinstance(child, ast.stmt):
            yield child


def _assigned(node: ast.AST) -> list[str]:
    if isinstance(node, ast.AnnAssign | ast.AugAssign):
        return [ast.unparse(node.target)] if node.value else []
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [ast.unparse(name) for target in targets for name in getattr(target, "elts", [target])]


def _called(node: ast.AST) -> str:
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
