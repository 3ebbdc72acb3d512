"""A whole run: each case in turn, reported and saved as soon as it ends."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from itertools import groupby

from ..model import ModelSource
from ..package import Package, require_uses
from ..project import Project
from . import saved
from .gpu import Gpu
from .layers import time_layer
from .liger import liger_installed
from .models import Models, full_size, load_models, shallow
from .race import describe
from .request import Request, Shape
from .results import Case, Results
from .sites import Site, find_sites, modules_at
from .table import one_line_summary
from .verdict import judge, with_cases
from .workloads import applies, time_workload

log = logging.getLogger(__name__)


def run(
    project: Project, package: Package, source: ModelSource, request: Request, gpu: Gpu
) -> Results:
    verdicts = tuple(judge(use.layer, ()) for use in require_uses(package))
    results = Results(
        True, saved.build_id(project), source.name, gpu.name, _versions(), (), verdicts
    )
    log.info("Timing %s in %s on the %s, in bfloat16", project.name, source.name, gpu.name)
    if "liger" in request.peers and not liger_installed():
        log.info("Liger isn't installed, so it isn't among the peers")

    runner = _Runner(project, package, source, request, gpu)
    start = time.monotonic()
    with _quiet_loader():
        for case in runner.cases():
            log.info("[%3.0f s] %s", time.monotonic() - start, one_line_summary(case))
            results = with_cases(results, [case])
            saved.save(project, results)
    if results.cases:
        log.info("Saved the figures and their chart: %s", saved.save_chart(project, results))
    return results


@contextmanager
def _quiet_loader() -> Iterator[None]:
    """It warns of every module that the package leaves alone, at each `train()` and `eval()`."""
    logger = logging.getLogger("kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _versions() -> dict[str, str]:
    names = ("torch", "triton", "transformers", "liger_kernel")
    # The first on the path is the one that is imported.
    return {n: d.version for n in names for d in list(metadata.distributions(name=n))[:1]}


class _Runner:
    def __init__(
        self, project: Project, package: Package, source: ModelSource, request: Request, gpu: Gpu
    ) -> None:
        self.package, self.source, self.request, self.gpu = package, source, request, gpu
        self.kernels = {kernel.layer: kernel for kernel in project.kernels}

    def cases(self) -> Iterator[Case]:
        shapes = self.request.shapes
        order = list(dict.fromkeys(shape.widths for shape in shapes))
        by_widths = sorted(shapes, key=lambda shape: order.index(shape.widths))
        for widths, same_widths in groupby(by_widths, key=lambda shape: shape.widths):
            yield from self._layer_cases(widths, list(same_widths))
        if self.request.workloads:
            yield from self._model_cases()
        with suppress(RuntimeError):  # after a kernel's bad access, which its case has recorded
            self.gpu.release()

    def _load(self, source: ModelSource) -> Models:
        with_liger = "liger" in self.request.peers and liger_installed()
        return load_models(source, self.package, self.gpu.device, with_liger=with_liger)

    def _layer_cases(self, widths: tuple[int, ...], shapes: list[Shape]) -> Iterator[Case]:
        uses = self.package.uses
        layers = [use.layer for use in uses if self._suits(use.layer, shapes[0])]
        try:
            models = self._load(shallow(self.source, widths))
            sites = [site for site in find_sites(models, uses) if _has(models, site, widths)]
        except Exception as error:  # here and below: the other cases still run
            failure = describe(error)
            yield from (Case(name, str(s), failure=failure) for name in layers for s in shapes)
            return
        for layer in layers:
            own = [site for site in sites if site.layer == layer]
            if not own:
                failure = "it replaces nothing" + " of this size" * bool(widths)
                yield Case(layer, str(shapes[0]), failure=f"{failure} in {self.source.name}")
            for site in own:
                yield from (self._layer_case(models, site, shape) for shape in shapes)

    def _layer_case(self, models: Models, site: Site, shape: Shape) -> Case:
        recipe = self.kernels[site.layer].recipe if site.layer in self.kernels else "custom"
        try:
            self.gpu.release()
            return time_layer(self.gpu, models, site, recipe, shape, self.request.peers)
        except Exception as error:
            return Case(site.layer, str(shape), failure=describe(error))

    def _suits(self, layer: str, shape: Shape) -> bool:
        return shape.suits(self.kernels[layer]) if layer in self.kernels else not shape.widths

    def _model_cases(self) -> Iterator[Case]:
        try:
            self.gpu.release()
            models = self._load(full_size(self.source))
        except Exception as error:
            failure = describe(error)
            yield from (Case(name, "", True, failure=failure) for name in self.request.workloads)
            return
        for workload in self.request.workloads:
            if not applies(workload, models.stock):
                log.info("Skipping %s: %s isn't a decoder alone", workload, self.source.name)
                continue
            try:
                self.gpu.release()
                case = time_workload(workload, self.gpu, models, self.request.peers)
            except Exception as error:
                case = Case(workload, "", True, failure=describe(error))
            yield case


def _has(models: Models, site: Site, widths: tuple[int, ...]) -> bool:
    """Whether the stock modules at `site` are of these widths."""
    modules = modules_at(models.stock, site.replaces)
    sizes = {size for module in modules for weight in module.parameters() for size in weight.shape}
    return not sizes or sizes >= set(widths)
