"""The Triton kernels compile for four GPUs, with the settings and the shared memory of each."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch

from ...compat.gpus import GPUS, Gpu, Planned, compiled_for, pretending
from ...compat.torch import without_matmuls
from ..harness import machine
from ..harness.probes import Probe, probes, round_pairs
from ..harness.subject import Subject
from ..harness.verdict import Failed, Skipped
from ..places import in_package

_OF_A_TILE = re.compile(r"block|tile|stages|size|dim", re.I)


def run(subject: Subject) -> str:
    if not (kernels := subject.triton_kernels):
        raise Skipped("The layers have no Triton code to compile.")
    if not machine.compiles():
        raise Skipped("Triton's compiler isn't available here.")
    folders = " ".join(variant.name for variant in subject.variants)
    gpus = [gpu for gpu in GPUS if gpu.kind in folders or "universal" in folders]
    if not (work := _plan(subject, gpus)):
        raise Skipped("No Triton kernel for these GPUs was launched, so none can be compiled.")

    for (gpu, _), launches in work.items():
        for number, (label, launch) in enumerate(launches):
            subject.step(f"Compiling {launch.name} for {gpu.name}, as launched by {label}")
            shared = _compile(subject, gpu, launch)
            # Only a kernel that keeps tiles in shared memory can need much more in another dtype.
            if number == 0 and shared < gpu.shared_bytes / 8 and not subject.options.full:
                break
    names = sorted({launches[0][1].name for launches in work.values()})
    detail = f"Compiled for {', '.join(gpu.name for gpu in gpus)}: {', '.join(names)}."
    if idle := [kernel.name for kernel in kernels if kernel.name not in names]:
        return f"{detail} Not compiled, since no call reached them: {', '.join(idle)}."
    return detail


def _compile(subject: Subject, gpu: Gpu, launch: Planned) -> int:
    outcome = compiled_for(gpu, launch)
    place = f"In the kernel at {in_package(subject.package, [launch.place])}"
    if isinstance(outcome, str):
        raise Failed(
            f"{outcome}\n{place}",
            "Python that the interpreter runs and the compiler doesn't take, or one GPU's "
            "intrinsic. `backends` in build.toml says which GPUs the package is for.",
        )
    if outcome > gpu.shared_bytes:
        raise Failed(
            f"It needs {outcome:,} bytes of shared memory, and {gpu.name} has "
            f"{gpu.shared_bytes:,}.\n{place}",
            "blocks that are too large for this GPU, or too many stages.",
        )
    return outcome


def _plan(subject: Subject, gpus: list[Gpu]) -> dict[tuple[Gpu, Any], list[tuple[str, Planned]]]:
    """For each GPU and kernel, its largest launch in 16 bits, and then that in float32.

    The package's own rules choose the launches, on CPU tensors that pass for each GPU's.
    """
    found: dict[tuple[Gpu, Any], dict[object, tuple[str, Planned]]] = {}
    unseen = list(subject.triton_kernels)
    if subject.replacements and subject.package.has_model:  # finding these takes true results
        _ = subject.true_pairs, subject.once(round_pairs)
    with without_matmuls():
        for probe in probes(subject, torch.bfloat16, unseen.copy, true_sizes=True):
            for gpu, launch in _launches(subject, probe, gpus):
                unseen[:] = [kernel for kernel in unseen if kernel.name != launch.name]
                kinds = found.setdefault((gpu, launch.kernel), {})
                kind = launch.is_float32, subject.options.full and repr(launch.constants)
                if kind not in kinds or _size(launch.constants) > _size(kinds[kind][1].constants):
                    kinds[kind] = probe.label, launch
    return {key: sorted(v.values(), key=lambda x: x[1].is_float32) for key, v in found.items()}


def _launches(subject: Subject, probe: Probe, gpus: list[Gpu]) -> Iterator[tuple[Gpu, Planned]]:
    for gpu in gpus:
        # The checks that run the kernels report any error.
        with pretending(gpu, subject.module, _size) as launches, suppress(Exception):
            probe.launch()
        yield from ((gpu, launch) for launch in launches)


def _size(constants: dict[str, Any]) -> tuple[int, int]:
    """Orders launches by their tiles, as far as names tell, and then by all of their sizes."""
    counts = {name: n for name, n in constants.items() if type(n) is int and n > 0}
    of_tiles = [count for name, count in counts.items() if _OF_A_TILE.search(name)]
    return math.prod(of_tiles), math.prod(counts.values())
