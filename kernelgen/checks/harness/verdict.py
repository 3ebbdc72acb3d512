"""How a check ends. It returns a sentence to pass, and raises `Failed` or `Skipped` otherwise."""

import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ...errors import KernelgenError, one_line
from ...package import Package
from ..places import in_package

T = TypeVar("T")


class Skipped(Exception):
    """The check couldn't run, for the reason given."""


class StockFailed(Skipped):
    """The stock model can't do this either, so there is nothing to hold the package to."""


class Failed(Exception):
    def __init__(self, what: str, cause: str = "") -> None:
        super().__init__(what)
        self.what, self.cause = what, cause
        self.case: str | None = None

    def detail(self) -> str:
        lines = [self.case, self.what, self.cause and f"Likely cause: {self.cause}"]
        return "\n".join(filter(None, lines))


def as_failure(error: BaseException, package: Package, case: str) -> Failed:
    failure = error if isinstance(error, Failed) else _raised(error, package)
    if failure.case is None:
        failure.case = case
    return failure


def root_cause(error: BaseException) -> BaseException:
    return _causes(error)[-1]


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _raised(error: BaseException, package: Package, cause: str = "") -> Failed:
    """What the package raised, and at which of its lines."""
    frames = [
        frame for link in _causes(error) for frame in traceback.extract_tb(link.__traceback__)
    ]
    place = in_package(package, [(f.filename, f.lineno or 0) for f in reversed(frames)])
    what = f"It raised {one_line(root_cause(error))}" + (f"\nAt {place}" if place else "")
    return Failed(what, getattr(root_cause(error), "likely_cause", cause))


@contextmanager
def failing_as(cause: str, package: Package) -> Iterator[None]:
    """Give whatever fails in the block this likely cause, unless it knows a better one."""
    try:
        yield
    except (Skipped, KernelgenError):
        raise
    except Failed as failure:
        failure.cause = failure.cause or cause
        raise
    except (Exception, SystemExit) as error:
        raise _raised(error, package, cause) from error


@contextmanager
def by_stock() -> Iterator[None]:
    """The block runs stock code alone, so an error in it is not the package's."""
    try:
        yield
    except (Skipped, Failed, KernelgenError):
        raise
    except Exception as error:
        raise StockFailed(f"The stock model can't do this ({one_line(error)}).") from error


def fail_on(problems: Sequence[str], cause: str = "") -> None:
    if distinct := list(dict.fromkeys(problems)):
        more = [f"... and {len(distinct) - 5} more."] * (len(distinct) > 5)
        raise Failed("\n".join(distinct[:5] + more), cause)


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


class shared(Generic[T]):
    """A cached property for set-up that several checks need. It remembers a verdict too."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, owner: Any, _: type | None = None) -> T:
        made = vars(owner).setdefault("_shared", {})
        if self not in made:
            try:
                made[self] = self._make(owner)
            except (Failed, Skipped) as verdict:
                made[self] = verdict
        if isinstance(made[self], Exception):
            raise made[self]
        return made[self]
