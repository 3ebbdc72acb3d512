"""What `bench` returns. `dataclasses.asdict` of it is what `--json` prints."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

# "kernel" is this project, "stock" is the model as it comes, and a "limit" is a roofline baseline.
Role = Literal["kernel", "stock", "peer", "limit"]
Clock = Literal["device", "wall"]


@dataclass(frozen=True)
class Spread:
    """Microseconds a call: the median and the quartiles of the samples."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        low, median, high = statistics.quantiles(samples, method="inclusive")
        return cls(round(median, 3), round(low, 3), round(high, 3))


@dataclass(frozen=True)
class Figure:
    """One entrant's result in one case."""

    name: str
    role: Role
    device: Spread | None = None
    wall: Spread | None = None
    peak_bytes: int | None = None
    error: float | None = None  # relative, against the case's reference
    failure: str = ""  # why it has no times
    note: str = ""

    def time(self, clock: Clock) -> Spread | None:
        return self.device if clock == "device" else self.wall


@dataclass(frozen=True)
class Case:
    subject: str  # a kernel's layer, or a workload of the whole model
    shape: str
    whole_model: bool = False
    clock: Clock = "device"  # the one that rates and charts go by
    work: float = 0.0  # per call, so that work / seconds is in `unit`
    unit: str = ""
    figures: tuple[Figure, ...] = ()
    failure: str = ""  # why it couldn't be set up

    @property
    def title(self) -> str:
        return f"{self.subject} {self.shape}".strip()

    def with_role(self, *roles: Role) -> list[Figure]:
        return [figure for figure in self.figures if figure.role in roles]

    def failed(self, *roles: Role) -> bool:
        return any(figure.failure for figure in self.with_role(*roles))

    def best(self, clock: Clock, *roles: Role) -> Figure | None:
        timed = {time.median: f for f in self.with_role(*roles) if (time := f.time(clock))}
        return timed[min(timed)] if timed else None

    def ratio(self, figure: Figure | None, to: Figure | None, clock: Clock) -> float | None:
        """How many times as fast as `to` this figure is."""
        own, other = (f.time(clock) if f else None for f in (figure, to))
        return other.median / own.median if own and other else None

    def speedup(self, figure: Figure | None, clock: Clock) -> float | None:
        return self.ratio(figure, self.best(clock, "stock"), clock)

    def rate(self, figure: Figure) -> float | None:
        time = figure.time(self.clock)
        return self.work / time.median * 1e6 if time and self.work else None


@dataclass(frozen=True)
class Verdict:
    layer: str
    pays: bool | None  # None: it wasn't timed
    speedup: float | None  # over stock eager in wall time: the geometric mean of its cases
    reason: str


@dataclass(frozen=True)
class Results:
    ok: bool  # every case ran, and every kernel gave the right result
    build: str  # the hash that ends the id of each variant
    model: str
    hardware: str
    versions: Mapping[str, str]
    cases: tuple[Case, ...]
    verdicts: tuple[Verdict, ...]


def results_from(values: Mapping[str, Any]) -> Results:
    """The inverse of `asdict`."""

    def figure(fields: dict[str, Any]) -> Figure:
        times = {clock: Spread(**fields[clock]) for clock in ("device", "wall") if fields[clock]}
        return Figure(**{**fields, **times})

    cases = tuple(
        Case(**case | {"figures": tuple(map(figure, case["figures"]))}) for case in values["cases"]
    )
    verdicts = tuple(Verdict(**verdict) for verdict in values["verdicts"])
    return Results(**{**values, "cases": cases, "verdicts": verdicts})
