"""A whole run: each case in turn, reported and saved as soon as it ends."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import metadata
from itertools import groupby, product

from kernels import get_local_kernel

from ..compare.loss import adds_loss
from ..compare.sites import Site
from ..core.project import Project
from ..loading.package import Package, require_uses
from ..model import ModelSource
from ..model.original import Originals
from ..plan.formats import stored_in
from . import saved
from .agenda import Agenda, Shape, recipes_of
from .contenders import Contenders, full_size, load_contenders, shallow
from .examples import time_example
from .gpu import Gpu
from .layers import time_layer
from .liger import liger_installed
from .payoff import judge, with_cases
from .quantised import load_quantised
from .race import describe
from .results import Case, Results
from .table import one_line_summary
from .timed_sites import sites_to_time
from .workloads import obstacle, time_workload

log = logging.getLogger(__name__)


def run(
    project: Project, package: Package, source: ModelSource | Originals, agenda: Agenda, gpu: Gpu
) -> Results:
    verdicts = tuple(judge(use.layer, ()) for use in require_uses(package))
    results = Results(
        True, saved.build_id(project), source.name, gpu.name, versions(), (), verdicts
    )
    log.info("Timing %s in %s on the %s, in bfloat16", project.name, source.name, gpu.name)
    if isinstance(source, Originals):
        cases = _example_cases(package, source, agenda, gpu)
    else:
        cases = _Runner(project, package, source, agenda, gpu).cases()
        if "liger" in agenda.peers and not liger_installed():
            log.info("Liger isn't installed, so it isn't among the peers")

    start = time.monotonic()
    with _quiet_loader():
        for case in cases:
            log.info("[%3.0f s] %s", time.monotonic() - start, one_line_summary(case))
            results = with_cases(results, [case])
            saved.save(project, results)
    if results.cases:
        log.info("Saved the figures and their chart: %s", saved.save_chart(project, results))
    return results


@contextmanager
def _quiet_loader() -> Iterator[None]:
    """The loader warns of each module that has no kernel, at every `train()` and `eval()`."""
    logger = logging.getLogger("kernels")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def versions() -> dict[str, str]:
    names = ("torch", "triton", "transformers", "liger_kernel")
    # If a library is installed twice, the first copy on the path is the one that is imported.
    return {n: d.version for n in names for d in list(metadata.distributions(name=n))[:1]}


def _example_cases(package: Package, source: Originals, agenda: Agenda, gpu: Gpu) -> Iterator[Case]:
    for (layer, original), shape in product(source.by_layer.items(), agenda.shapes):
        try:
            gpu.release()
            case = time_example(gpu, package, layer, original, shape, agenda.peers)
        except Exception as error:  # the other cases still run
            case = Case(layer, str(shape), failure=describe(error))
        if case:
            yield case


class _Runner:
    def __init__(
        self, project: Project, package: Package, source: ModelSource, agenda: Agenda, gpu: Gpu
    ) -> None:
        self.package, self.source, self.agenda, self.gpu = package, source, agenda, gpu
        self.recipes = recipes_of(project)
        self.with_liger = "liger" in agenda.peers and liger_installed()

    def cases(self) -> Iterator[Case]:
        shapes = self.agenda.shapes
        order = list(dict.fromkeys(shape.widths for shape in shapes))
        by_widths = sorted(shapes, key=lambda shape: order.index(shape.widths))
        for widths, same_widths in groupby(by_widths, key=lambda shape: shape.widths):
            yield from self._layer_cases(widths, list(same_widths))
        if self.agenda.workloads:
            yield from self._model_cases()
        with suppress(RuntimeError):  # raised after an illegal access, which its case has recorded
            self.gpu.release()

    def _load(self, source: ModelSource) -> Contenders:
        return load_contenders(source, self.package, self.gpu.device, with_liger=self.with_liger)

    def _layer_cases(self, widths: tuple[int, ...], shapes: list[Shape]) -> Iterator[Case]:
        uses = self.package.uses
        layers = [use.layer for use in uses if shapes[0].suits(self.recipes.get(use.layer))]
        try:
            models = self._load(shallow(self.source, widths))
            # A fused loss replaces no module, so only the model's training step times it.
            classes = get_local_kernel(self.package.root).layers
            layers = [layer for layer in layers if not adds_loss(getattr(classes, layer))]
            sites = [site for site in sites_to_time(models, uses) if _has(models, site, widths)]
        except Exception as error:  # here and below: the other cases still run
            failure = describe(error)
            yield from (Case(name, str(s), failure=failure) for name in layers for s in shapes)
            return
        for layer in layers:
            own = [site for site in sites if site.use.layer == layer]
            if not own:
                failure = "it replaces nothing" + " of this size" * bool(widths)
                yield Case(layer, str(shapes[0]), failure=f"{failure} in {self.source.name}")
            for site in own:
                yield from (self._layer_case(models, site, shape) for shape in shapes)

    def _layer_case(self, models: Contenders, site: Site, shape: Shape) -> Case:
        recipe = self.recipes.get(site.use.layer)
        try:
            self.gpu.release()
            return time_layer(self.gpu, models, site, recipe, shape, self.agenda.peers)
        except Exception as error:
            return Case(site.use.layer, str(shape), failure=describe(error))

    def _model_cases(self) -> Iterator[Case]:
        """A quantised checkpoint is timed in its own format."""
        format = self.agenda.quantized or next(iter(stored_in(self.source.config).formats), None)
        for case in self._workload_cases(format):
            yield replace(case, shape=f"{case.shape} in {format}".strip()) if format else case

    def _workload_cases(self, format: str | None) -> Iterator[Case]:
        try:
            self.gpu.release()
            if format:
                given = self.source, self.package, self.gpu.device, format
                models = load_quantised(*given, with_liger=self.with_liger)
            else:
                models = self._load(full_size(self.source))
        except Exception as error:
            failure = describe(error)
            yield from (Case(w.name, "", True, failure=failure) for w in self.agenda.workloads)
            return
        for workload in self.agenda.workloads:
            if reason := obstacle(workload.name, models.stock):
                log.info("Skipping %s in %s: %s", workload.name, self.source.name, reason)
                continue
            try:
                self.gpu.release()
                case = time_workload(workload, self.gpu, models, self.agenda.peers)
            except Exception as error:
                case = Case(workload.name, "", True, failure=describe(error))
            yield case


def _has(models: Contenders, site: Site, widths: tuple[int, ...]) -> bool:
    """Whether the stock modules at `site` are of these widths."""
    modules = site.stock_modules(models.stock)
    sizes = {size for module in modules for weight in module.parameters() for size in weight.shape}
    return not sizes or sizes >= set(widths)
