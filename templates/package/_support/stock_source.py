"""Noticing that Transformers has changed a `forward` which `layers.py` holds a copy of."""

import ast
import functools
import hashlib
import inspect
import textwrap
import warnings
from typing import Any, Optional

from torch import nn


def warn_if_stock_changed(layout: nn.Module, copied: str) -> None:
    """`copied` is the `fingerprint` that the Layout's base class had when it was copied."""
    _compare(type(layout).__bases__[0], copied)


@functools.cache  # one warning, however many layers there are
def _compare(stock: type, copied: str) -> None:
    if fingerprint(stock) not in (copied, None):
        warnings.warn(
            f"This kernel holds a copy of {stock.__name__}.forward, which is different in the "
            "installed Transformers, so results may differ from the stock model's. "
            "The kernel's author can refresh it with `kernelgen update`.",
            stacklevel=3,
        )


def fingerprint(cls: Any) -> Optional[str]:
    """A hash of what `cls.forward` does, or None if its source isn't installed.

    Comments, layout, the docstring, annotations and the version of Python don't change it.
    """
    try:
        source = inspect.getsource(inspect.unwrap(cls.forward))
    except (OSError, TypeError):
        return None
    tree = ast.parse("if 1:\n" + textwrap.indent(source, " "))
    forward = next(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    body = forward.body[ast.get_docstring(forward) is not None :]
    return hashlib.sha256(ascii(_outline([forward.args, body])).encode()).hexdigest()[:12]


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(item) for item in node]
    if not isinstance(node, ast.AST):
        return node
    # Newer versions of Python add fields, which are empty in older code.
    fields = [field for field in ast.iter_fields(node) if field[1] not in (None, [])]
    kept = [(name, _outline(value)) for name, value in fields if name != "annotation"]
    return type(node).__name__, kept
