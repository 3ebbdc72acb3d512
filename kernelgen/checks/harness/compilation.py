"""Compiling for GPUs that aren't here: record launches, and hand them to a second process."""

import io
import json
import pickle
import subprocess
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch

from ..supervisor import python_command
from . import machine
from .interpreter import Launch
from .tensors import dtype_name
from .trial import FEW, MANY, ONE, Case, Trial
from .verdict import Failed, Skipped, StockFailed

if TYPE_CHECKING:
    from .subject import Subject

TARGETS = {"sm_80": "cuda", "sm_90": "cuda", "gfx942": "rocm"}


class Compilation:
    """Starts when it is made, and runs beside the other checks."""

    def __init__(self, subject: "Subject") -> None:
        if subject.gpu:
            raise Skipped("It stands in for a GPU, and the kernels ran on a real one.")
        if not subject.has_triton:
            raise Skipped("The layers have no Triton code to compile.")
        if not machine.interprets():
            raise Skipped("Triton's interpreter isn't available here.")
        folders = " ".join(variant.name for variant in subject.variants)
        self.targets = [
            t for t, kind in TARGETS.items() if kind in folders or "universal" in folders
        ]
        self.work = _plan(subject, self.targets)
        if not self.work:
            raise Skipped("No Triton kernel for these GPUs was launched, so none can be compiled.")

        job, self._results = subject.scratch / "compile.pickle", subject.scratch / "compiled.jsonl"
        job.write_bytes(_pickled(self.work))
        self._results.touch()
        command, environment = python_command(f"{__package__}.compiler")
        self._errors = subject.scratch / "compiler.log"
        with self._errors.open("wb") as log:
            self._process = subprocess.Popen(
                [*command, subject.variant, job, self._results],
                env=environment | {"TRITON_INTERPRET": "0"},
                stdout=log,
                stderr=log,
            )
        subject.cleanup.enter_context(self._process)
        subject.cleanup.callback(self._process.kill)

    def outcomes(self, subject: "Subject") -> list[dict[str, Any]]:
        """For each piece of work: its `error`, or the `shared` memory that it needs."""
        done: list[str] = []
        announced = -1
        while len(done) < len(self.work):
            if announced != len(done):
                announced = len(done)
                subject.step(self.work[announced][0])
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)
            ended = self._process.returncode is not None
            done = self._results.read_text().split("\n")[:-1]
            if ended and len(done) < len(self.work):
                subject.step(self.work[len(done)][0])
                last = self._errors.read_text(errors="replace").strip().splitlines()[-3:]
                raise Failed("\n".join(["The compiler died.", *last]))
        return [json.loads(line) for line in done]


def _plan(subject: "Subject", targets: list[str]) -> list[tuple[str, str, Launch]]:
    """Each kernel once for each target, in bfloat16 if it can be. --full takes every variant."""
    launches: dict[object, tuple[str, Launch]] = {}
    for dtype in (torch.bfloat16, torch.float32, torch.float16):
        for pair in [*reversed(subject.true_pairs), *subject.pairs]:
            for size, grad in ((FEW, pair.has_backward), (ONE, False), (FEW, False), (MANY, False)):
                with suppress(StockFailed), subject.interpreter.dry() as recorded:
                    trial = Trial(pair, Case(size, dtype, grad))
                    with suppress(Exception):  # the checks that run it say why
                        trial.run(trial.kernel)
                    for launch in recorded:
                        label = f"{launch.name} in {dtype_name(dtype)} at width {pair.width}"
                        variant = (label, repr(launch.kwargs)) if subject.options.full else ()
                        launches.setdefault((launch.module, launch.name, variant), (label, launch))
    return [
        (f"Compiling {label} for {target}", target, launch)
        for label, launch in launches.values()
        for target in targets
    ]


def _pickled(work: object) -> bytes:
    class ByName(pickle.Pickler):
        def persistent_id(self, thing: Any) -> tuple[str, ...] | None:
            if type(thing).__module__.startswith("triton.runtime") and hasattr(thing, "fn"):
                return thing.fn.__module__, thing.fn.__name__  # a kernel given as an argument
            return None

    buffer = io.BytesIO()
    ByName(buffer).dump(work)
    return buffer.getvalue()
