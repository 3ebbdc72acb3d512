"""Timing a project against what people would use instead. Importing this doesn't import torch."""

from collections.abc import Sequence

from ..package import open_package
from ..project import StrPath, find_project
from .request import read_request
from .results import Case, Figure, Results, Spread, Verdict
from .saved import card_section

__all__ = ["Case", "Figure", "Results", "Spread", "Verdict", "bench", "card_section"]


def bench(
    project: StrPath | None = None,
    *,
    model: str | None = None,
    shapes: Sequence[str] = (),
    only: Sequence[str] = (),
    peers: Sequence[str] = (),
    trust_remote_code: bool = False,
) -> Results:
    """Verify, then time, a project's kernels on the GPU, and save the figures under benchmarks/.

    `shapes`, `only` and `peers` take what the command's `--shape`, `--only` and `--peer` take.
    A case or a peer that fails is recorded in the results, and the rest still run.
    """
    found = find_project(project)
    request = read_request(found, shapes=shapes, only=only, peers=peers)

    from .gpu import find_gpu

    gpu = find_gpu()

    from ..model import project_model
    from .run import run

    source = project_model(found, model, trust_remote_code=trust_remote_code)
    return run(found, open_package(found.root), source, request, gpu)
