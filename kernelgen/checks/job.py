"""What the parent asks of the check worker, and the progress that the worker reports."""

from dataclasses import dataclass, field
from pathlib import Path

from ..loading.package import Package


@dataclass(frozen=True)
class Options:
    seed: int = 0
    full: bool = False  # true sizes and Inductor, even without a GPU
    real_weights: bool = False


@dataclass(frozen=True)
class Job:
    package: Package
    names: tuple[str, ...]
    model: str | None
    trust_remote_code: bool
    options: Options
    timeout: float
    folder: Path = field(default_factory=Path.cwd)  # a warm worker may have started elsewhere


@dataclass(frozen=True)
class Ready:
    model: str
    hardware: str
    versions: dict[str, str]


@dataclass(frozen=True)
class Step:
    """The case that is about to run, so that the parent can name it if the worker dies."""

    check: str
    case: str
