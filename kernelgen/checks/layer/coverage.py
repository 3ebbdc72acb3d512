"""Every kernel that the package ships runs in a call whose result is compared, or is named."""

from contextlib import suppress

from ...compare.interpreter import RecordedLaunch
from ..harness.launched import launched_by
from ..harness.probes import Probe, probes
from ..harness.subject import Subject
from ..harness.verdict import Skipped, failing_as, summary

MOST_PROGRAMS = 60_000  # in one call, for the interpreter: about a minute
_CAUSE = "a kernel that only this size, dtype or mode launches."


def run(subject: Subject) -> str:
    if not (kernels := subject.kernels):
        return "The package has no Triton or CUDA kernel."
    coverage, why = _Coverage(subject), "No call that was tried here launches them."
    try:
        if reason := subject.why_kernels_cant_run():
            raise Skipped(f"Nothing can be launched: {reason}")
        for probe in probes(subject, subject.half, lambda: coverage.left, true_sizes=False):
            coverage.add(probe)
    except Skipped as obstacle:
        why = str(obstacle)
    subject.step("")
    if left := coverage.left:
        count = f"{len(left)} of {len(kernels)} kernels"
        raise Skipped(f"Not proved, {count}: {', '.join(map(str, left))}. {why}")
    names = ", ".join(kernel.name for kernel in kernels)
    return summary(f"Each kernel ran and matches ({names})", *coverage.shares)


class _Coverage:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.left = subject, list(subject.kernels)
        self.shares: list[float] = []
        self._tried: set[object] = set()  # the variants of kernels

    def add(self, probe: Probe) -> None:
        subject = self.subject
        subject.step(probe.label)
        with suppress(Skipped):  # stock can't do it, or the interpreter can't
            if subject.gpu:
                self._add_on_a_gpu(probe)
            else:
                self._add_interpreted(probe)

    def _add_on_a_gpu(self, probe: Probe) -> None:
        """Only the profiler sees a direct launch, and it gives no more than a name."""
        self._verify(probe, [])
        names = [kernel.name for kernel in self.subject.kernels]
        ran = launched_by(self.subject, probe.launch) if self.left else ()
        self.left = [k for k in self.left if k.name not in ran or names.count(k.name) > 1]

    def _add_interpreted(self, probe: Probe) -> None:
        """The interpreter is slow, so a call runs only if a dry run shows something new in it."""
        with self.subject.dry_run() as planned, suppress(Exception):  # its results are garbage
            probe.launch()
        new = {_variant(launch): launch.name for launch in planned}
        new = {variant: name for variant, name in new.items() if variant not in self._tried}
        if not new or sum(launch.programs for launch in planned) > MOST_PROGRAMS:
            return
        launches = self.subject.interpreter.launches
        before = len(launches)
        self._verify(probe, list(new.values()))
        self._tried |= new.keys()
        ran = {name for launch in launches[before:] if launch.programs for name in launch.functions}
        self.left = [k for k in self.left if (self.subject.module_of(k), k.name) not in ran]

    def _verify(self, probe: Probe, suspects: list[str]) -> None:
        if suspects:
            self.subject.step(f"{probe.label}, for {', '.join(dict.fromkeys(suspects))}")
        with failing_as(_CAUSE, self.subject.package):
            self.shares.append(probe.verify() or 0.0)


def _variant(launch: RecordedLaunch) -> object:
    """What a kernel can branch on as it compiles: a flag, a name, None, or a count of one."""

    def trait(value: object, is_constant: bool) -> object:
        if type(value) is int:
            return min(value, 2) if is_constant else int
        return value if isinstance(value, bool | str) else type(value)

    constants = [(n, trait(v, True)) for n, v in launch.kwargs.items() if not n.startswith("num_")]
    return launch.functions, *(trait(value, False) for value in launch.args), *constants
