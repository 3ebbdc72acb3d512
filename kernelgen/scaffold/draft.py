"""A project in memory, which takes a kernel only after it has reproduced the twin."""

import logging
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..builder.store import read_tree, replace_build, write_tree
from ..builder.variant import noarch_variant, read_sources
from ..card import Use, read_uses
from ..errors import Refused, UsageError
from ..model import dump_config, project_model
from ..package import Package
from ..plan.catalog import Recipe
from ..plan.conflicts import refuse_conflicts, with_use
from ..plan.facts import Facts
from ..plan.rules import refuse_if_quantised
from ..plan.spec import KernelSpec, Request
from ..project import MANIFEST, MODEL_CONFIG, Project, open_project, read_text
from ..render import Files, Settings, add_kernel, render_tree
from ..trial import try_on_twin
from .destination import Destination, Written, refuse_collisions, write_files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    destination: Destination
    facts: Facts
    on_disk: Files
    uses: tuple[Use, ...]
    changes: Files = field(default_factory=dict)
    kernels: tuple[KernelSpec, ...] = ()

    def with_kernel(self, recipes: Sequence[Recipe], request: Request) -> "Draft":
        """With the first of the recipes' proposals that proves right. Else, the last refusal."""
        *preferred, last = recipes
        for recipe in preferred:
            try:
                return self._with_recipe(recipe, request)
            except Refused as refusal:
                skipped = refusal.message
        draft = self._with_recipe(last, request)
        if preferred:
            log.warning("%s", skipped)
        return draft

    def write(self, dry_run: bool = False) -> Written:
        root = self.destination.root
        assert root is not None
        replacing = set(self.on_disk)
        if dry_run:
            refuse_collisions(root, self.changes, replacing)
        else:
            write_files(root, self.changes, replacing)
        for note in (note for kernel in self.kernels for note in kernel.notes):
            log.warning("%s", note)
        return Written(
            root,
            layers=tuple(kernel.layer for kernel in self.kernels),
            created=tuple(sorted(self.changes.keys() - replacing)),
            changed=tuple(sorted(self.changes.keys() & replacing)),
            dry_run=dry_run,
        )

    def _with_recipe(self, recipe: Recipe, request: Request) -> "Draft":
        if self.destination.backend not in recipe.backends:
            raise Refused(
                f"The {recipe.name} recipe has no {self.destination.backend} code.",
                f"Use it in a project of its own, with --backend {recipe.backends[0]}.",
            )
        faults = []
        for spec in recipe.plan(self.facts, request):
            if request.replaces and any(use.layer == spec.layer for use in self.uses):
                # A second class for the same recipe.
                name = f"Custom{self.facts.find_class(request.replaces).__name__}"
                spec = spec if request.name else replace(spec, use=replace(spec.use, layer=name))
            refuse_if_quantised(self.facts, spec.rules)
            refuse_conflicts(self.facts, self.uses, spec)
            draft = self._with_spec(spec)
            log.info("Trying %s on a twin of %s", spec.layer, self.facts.source.name)
            if (fault := draft._fault()) is None:
                return draft
            faults.append(fault)
        beside = ", beside the project's other kernels" if self.uses else ""
        scan = self.facts.scan_command
        raise Refused(
            f"{spec.layer} doesn't reproduce {self.facts.model_type}{beside}: {faults[0]}.",
            "See if those pass alone: kernelgen check" if self.uses else f"See what fits: {scan}",
        )

    def _with_spec(self, spec: KernelSpec) -> "Draft":
        destination = self.destination.named(spec.name)
        changes = self.changes if self.uses else self._empty_project(destination)
        uses = with_use(self.facts, self.uses, spec.use)
        added = add_kernel({**self.on_disk, **changes}, spec, uses, self.facts.source.auto_class)
        return replace(
            self,
            destination=destination,
            uses=uses,
            changes={**changes, **added},
            kernels=(*self.kernels, spec),
        )

    def _empty_project(self, destination: Destination) -> Files:
        options, source = destination.options, self.facts.source
        settings = Settings(
            name=str(destination.name),
            backend=destination.backend,
            model=source.name,
            description=options.description.strip(),
            author=options.author.strip(),
            license=options.license.strip(),
        )
        template = str(options.template).strip() if options.template else None
        tree = render_tree(settings, template, options.trust_remote_code)
        return {**tree, MODEL_CONFIG: dump_config(source).encode()}

    def _fault(self) -> str | None:
        with tempfile.TemporaryDirectory() as scratch:
            write_tree(Path(scratch), {**self.on_disk, **self.changes})
            project = open_project(Path(scratch))
            # An id of its own, or the loader would later hand out this module for the real build.
            sources = {**read_sources(project), "trial.json": f'"{uuid.uuid4()}"'.encode()}
            variants = [
                noarch_variant(project, sources, d) for d in ("cpu", "cuda", "rocm", "metal")
            ]
            replace_build(project.root, variants)
            return try_on_twin(Package(project.root, self.uses), self.facts.twin)


def start_draft(destination: Destination) -> Draft:
    project, options = destination.project, destination.options
    typed = str(options.model).strip() if options.model else None
    source = project_model(project, typed, trust_remote_code=options.trust_remote_code)
    if project is None:
        return Draft(destination, Facts(source, typed), on_disk={}, uses=())
    if typed:
        own = project_model(project, trust_remote_code=options.trust_remote_code)
        if dump_config(own) != dump_config(source):
            raise UsageError(
                f"{project.name} is a project for {project.model}, not for {source.name}.",
                "Leave out --model, or start another project with --out.",
            )
    uses = read_uses(read_text(project.card))
    if not uses:
        raise UsageError(f"{project.card} has lost its KernelConfig mapping.", "Put it back.")
    return Draft(destination, Facts(source, typed), _project_files(project), uses)


def _project_files(project: Project) -> Files:
    """The files that adding a kernel may read, change or leave alone."""
    read_sources(project)  # for its errors, which name the file and the line
    files = {
        f"{folder}/{name}": content
        for folder in ("torch-ext", "csrc")
        for name, content in read_tree(project.root / folder).items()
    }
    for name in (MANIFEST, "build.toml", "CARD.md", "README.md"):
        if (project.root / name).is_file():
            read_text(project.root / name)
            files[name] = (project.root / name).read_bytes()
    return files
