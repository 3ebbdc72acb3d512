"""Timing a project against what people would use instead. Importing this doesn't import torch."""

from collections.abc import Sequence

from ..core.origin import refuse_a_model
from ..core.project import StrPath, find_project
from ..loading.package import open_package
from .agenda import read_agenda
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
    use: Sequence[str] = (),
    trust_remote_code: bool = False,
    quantized: str | None = None,
) -> Results:
    """Verify, then time, a project's kernels on the GPU, and save the figures under benchmarks/.

    `shapes`, `only` and `peers` take what the command's `--shape`, `--only` and `--peer` take.
    `use` gives the mapping, where the card shows none. `quantized` is a format for the whole model.
    A case or a peer that fails is recorded in the results, and the rest still run.
    """
    found = find_project(project, any_author=True)
    refuse_a_model(found, model)
    agenda = read_agenda(found, shapes=shapes, only=only, peers=peers, quantized=quantized)

    from .gpu import find_gpu

    gpu = find_gpu()

    from ..model import project_model
    from ..model.original import Originals
    from .run import run

    source = (
        project_model(found, model, trust_remote_code=trust_remote_code)
        if found.has_model
        else Originals(found.model, found)
    )
    return run(found, open_package(found.root, use=use), source, agenda, gpu)
