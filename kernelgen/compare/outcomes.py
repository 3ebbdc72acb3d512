"""How a comparison ends when it doesn't pass."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..core.errors import KernelgenError, one_line


class Skipped(Exception):
    """The comparison couldn't run, for the reason given."""


class StockFailed(Skipped):
    """The stock model can't do this either, so there is nothing to compare the package with."""


class Failed(Exception):
    def __init__(self, what: str, cause: str = "") -> None:
        super().__init__(what)
        self.what, self.cause = what, cause
        self.case: str | None = None

    def detail(self) -> str:
        lines = [self.case, self.what, self.cause and f"Likely cause: {self.cause}"]
        return "\n".join(filter(None, lines))


@contextmanager
def by_stock() -> Iterator[None]:
    """The block runs stock code alone, so an error in it is not the package's."""
    try:
        yield
    except (Skipped, Failed, KernelgenError):
        raise
    except Exception as error:
        raise StockFailed(f"The stock model can't do this ({one_line(error)}).") from error


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
