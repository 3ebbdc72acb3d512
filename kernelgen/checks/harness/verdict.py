"""How a check ends. It returns a sentence to pass, and raises `Failed` or `Skipped` otherwise."""

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from ...compare.outcomes import Failed, Skipped, StockFailed, by_stock, some
from ...core.errors import KernelgenError, one_line, root_cause
from ...loading.package import Package
from ..places import in_package

__all__ = [
    "Failed",
    "Skipped",
    "StockFailed",
    "as_failure",
    "by_stock",
    "fail_on",
    "failing_as",
    "shared",
    "some",
    "summary",
]

T = TypeVar("T")


def as_failure(error: BaseException, package: Package, case: str) -> Failed:
    failure = error if isinstance(error, Failed) else _raised(error, package)
    if failure.case is None:
        failure.case = case
    return failure


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *(_causes(error.__cause__) if error.__cause__ else ())]


def _raised(error: BaseException, package: Package, cause: str = "") -> Failed:
    """What the package raised, and at which of its lines."""
    frames = [
        frame for link in _causes(error) for frame in traceback.extract_tb(link.__traceback__)
    ]
    place = in_package(package, [(f.filename, f.lineno or 0) for f in reversed(frames)])
    what = f"It raised {one_line(root_cause(error))}" + (f"\nAt {place}" if place else "")
    if re.search("CUDA.* out of memory|CUBLAS_STATUS_ALLOC_FAILED", what):
        cause = "the GPU is full. See with nvidia-smi whether another program is using it."
    return Failed(what, getattr(root_cause(error), "likely_cause", cause))


@contextmanager
def failing_as(cause: str, package: Package) -> Iterator[None]:
    """Give whatever fails in the block this likely cause, unless the failure already has one."""
    try:
        yield
    except (Skipped, KernelgenError):
        raise
    except Failed as failure:
        failure.cause = failure.cause or cause
        raise
    except (Exception, SystemExit) as error:
        raise _raised(error, package, cause) from error


def fail_on(problems: Sequence[str], cause: str = "") -> None:
    if distinct := list(dict.fromkeys(problems)):
        more = [f"... and {len(distinct) - 5} more."] * (len(distinct) > 5)
        raise Failed("\n".join(distinct[:5] + more), cause)


def summary(what: str, *shares: float) -> str:
    return f"{what}; the worst error is {max(shares):.0%} of its bound."


class shared(Generic[T]):
    """A cached property for set-up that several checks need. It caches a failure or a skip too."""

    def __init__(self, make: Callable[[Any], T]) -> None:
        self._make = make

    def __get__(self, owner: Any, _: type | None = None) -> T:
        made = vars(owner).setdefault("_shared", {})
        if (make := self._make) not in made:
            try:
                made[make] = make(owner)
            except (Failed, Skipped) as verdict:
                made[make] = verdict
        if isinstance(made[make], Exception):
            raise made[make]
        return made[make]
