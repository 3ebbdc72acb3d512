"""A failed import from Transformers is put off until a Layout is built, but never ignored.

The package has to import without Transformers. But a Layout that lost its `conversion_mapping` to a
renamed import would load with uninitialised weights.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

TESTED_TRANSFORMERS = "5.27"

_errors: list[Any] = []


def note_import_error() -> None:
    """Call this while handling the ImportError."""
    _errors.append(sys.exc_info()[1])


def require_imports() -> None:
    if _errors and sys.modules.get("transformers") is not None:
        raise _explained(_errors[0])


@contextlib.contextmanager
def explained_imports() -> Iterator[None]:
    """For imports that are made as a model is built."""
    try:
        yield
    except ImportError as error:
        raise _explained(error) from error


class MissingClass(nn.Module):
    """Stands in for a Layout's base class that couldn't be imported."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise _explained(_errors[0])


def _explained(error: Exception) -> ImportError:
    return ImportError(
        f"This kernel was tested with Transformers {TESTED_TRANSFORMERS}, and an import that it "
        f"needs has failed ({error}). Install that version, or update the kernel."
    )
