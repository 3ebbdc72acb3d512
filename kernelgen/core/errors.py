"""Every error that a user can meet. A message names the cause, and `fix` says what to do."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path


class KernelgenError(Exception):
    """A check, the compiler or the Hub said no."""

    exit_code = 1

    def __init__(self, message: str, fix: str = "") -> None:
        super().__init__(f"{message}\n{fix}".strip())
        self.message = message
        self.fix = fix


class UsageError(KernelgenError):
    """The request can't be met as typed."""

    exit_code = 2


class Refused(UsageError):
    """kernelgen can't write a package that is exactly right for this model."""


class SeveralProjects(UsageError):
    """More than one project could be meant."""

    def __init__(self, folders: Sequence[Path]) -> None:
        names = ", ".join(folder.name for folder in folders)
        super().__init__(f"There are several projects here: {names}.", "Name the one you mean.")
        self.folders = tuple(folders)


def suggest(typed: str, known: Iterable[str]) -> str:
    """A fix for a name that isn't among `known`: the near miss, or else the choices."""
    by_folded = {name.casefold(): name for name in known}
    if close := get_close_matches(typed.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]}?"
    names = sorted(by_folded.values())
    return f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"


def one_line(error: BaseException) -> str:
    """A library's exception, short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error
