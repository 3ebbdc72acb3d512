"""A project in memory. A kernel is added only if it matches stock on the twin."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..builder.variant import read_sources
from ..core.card import Use, read_uses
from ..core.commands import command
from ..core.errors import Refused, UsageError
from ..core.files import (
    Files,
    changes_between,
    decoded,
    refuse_collisions,
    refuse_unsafe_changes,
    write_files,
)
from ..core.generator import VERSION
from ..core.lock import LOCK, Lock
from ..core.origin import folder_for
from ..core.project import MANIFEST, MODEL_CONFIG, KernelEntry, Project
from ..model import EXAMPLES, dump_config, dump_examples, own_model, resolve_model, with_examples
from ..model.hub_defaults import lost_if_replaced
from ..model.original import Original, Originals
from ..plan.conflicts import refuse_conflicts, replaced_paths, with_use
from ..plan.facts import Facts, NoModel
from ..plan.rules import refuse_if_quantised
from ..plan.spec import KernelSpec, Recipe, Request
from ..recipes.catalog import plan
from ..render import Settings, add_kernel, render_template, render_tree
from ..render.manifest import with_entry, with_generator
from ..updating import is_current, plan_update, read_lock, read_project
from ..updating.requests import record
from .destination import Destination, Written
from .proving import find_fault

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    destination: Destination
    facts: Facts
    on_disk: Files = field(default_factory=dict)
    files: Files = field(default_factory=dict)  # the whole project; empty until it has a kernel
    lock: Lock = field(default_factory=Lock)
    kernels: tuple[KernelSpec, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def uses(self) -> tuple[Use, ...]:
        return _uses(self.files)

    def with_kernel(self, recipes: Sequence[Recipe], request: Request) -> "Draft":
        """Add the first proposal that passes on the twin, or raise the last recipe's refusal."""
        refusals: list[Refused] = []
        for recipe in recipes:
            try:
                draft = self._with_recipe(recipe, request)
            except Refused as refusal:
                refusals.append(refusal)
                continue
            for skipped in refusals:
                log.warning("%s", skipped.message)
            return draft
        raise refusals[-1]

    def write(self, dry_run: bool = False) -> Written:
        root = self.destination.root
        assert root is not None
        before, after = self.on_disk, {**self.files, LOCK: self.lock.dump()}
        changes = changes_between(before, after)
        (refuse_unsafe_changes if dry_run else write_files)(root, changes, before)
        for note in (*self.notes, *(note for kernel in self.kernels for note in kernel.notes)):
            log.warning("%s", note)
        return Written(
            root,
            layers=tuple(kernel.layer for kernel in self.kernels),
            created=tuple(sorted(after.keys() - before.keys())),
            changed=tuple(sorted(changes.keys() & before.keys() & after.keys())),
            dry_run=dry_run,
            removed=tuple(sorted(before.keys() - after.keys())),
            model_options=self.facts.source.options,
        )

    def _with_recipe(self, recipe: Recipe, request: Request) -> "Draft":
        if self.destination.backend not in recipe.backends:
            raise Refused(
                f"The {recipe.name} recipe has no {self.destination.backend} code.",
                f"Use it in a project of its own, with --backend {recipe.backends[0]}.",
            )
        faults = []
        for spec in self._proposals(recipe, request):
            if spec.rules:
                refuse_if_quantised(self.facts, spec.rules)
            refuse_conflicts(self.facts, self.uses, spec)
            draft = self._started(spec.name)._with_spec(spec, request)
            log.info("Trying %s on %s", spec.layer, self.facts.trial)
            if (fault := find_fault(draft.files, self.facts)) is None:
                return draft
            log.debug("%s: %s", spec.layer, fault)
            faults.append(fault)
        beside = ", beside the project's other kernels" if self.uses else ""
        if project := self.destination.project:
            fix = f"Test those first: {command('check', project.root, *self.facts.source.options)}"
        elif request.original:
            fix = "See that its results on the example are finite, and the same each time."
        else:
            fix = f"See what fits: {self.facts.scan_command}"
        what = request.original.name if request.original else self.facts.model_type
        raise Refused(f"{spec.layer} doesn't reproduce {what}{beside}: {faults[0]}.", fix)

    def _proposals(self, recipe: Recipe, request: Request) -> Iterator[KernelSpec]:
        for spec in plan(recipe, self.facts, request):
            taken = any(use.layer == spec.layer for use in self.uses)
            if taken and (request.replaces or request.chain) and not request.name:
                # The recipe's layer name is taken, so name this one after the class it replaces.
                if request.chain:
                    name = request.chain.parent_class.__name__ + spec.layer
                else:
                    name = f"Custom{self.facts.find_class(str(request.replaces)).__name__}"
                yield from plan(recipe, self.facts, replace(request, name=name))
                return
            yield spec

    def _with_spec(self, spec: KernelSpec, request: Request) -> "Draft":
        def added_to(files: Files) -> Files:
            uses = with_use(self.facts, _uses(files), spec.use)
            return add_kernel(files, spec, uses, self._settings, self.facts)

        base = self.lock.base
        to_base = added_to(base)
        # A file that the kernel needs, and that kernelgen didn't write, is the owner's.
        theirs = (to_base.keys() - base.keys() - self.lock.derived.keys()) & self.files.keys()
        kept = request.original.files if request.original else {}
        copies = {f"{folder_for(str(request.name))}/{name}": kept[name] for name in kept}
        theirs |= copies.keys() & self.files.keys()
        refuse_collisions({(self.destination.root or Path()) / name for name in theirs})
        edited = any(self.files.get(name) != content for name, content in base.items())
        entry = KernelEntry(spec.layer, spec.recipe.name, record(request))
        replaced = (self.facts.modules[path] for path in replaced_paths(self.facts, spec.use))
        lost = sorted(set(filter(None, map(lost_if_replaced, replaced))))
        return replace(
            self,
            notes=(*self.notes, *lost),
            files={
                **self.files,
                **copies,
                **(added_to(self.files) if edited else to_base),
                MANIFEST: with_entry(self.files[MANIFEST], entry),
            },
            lock=replace(self.lock, base={**base, **to_base}),
            kernels=(*self.kernels, spec),
        )

    def _started(self, name: str) -> "Draft":
        """This draft with an empty project's files, unless it has files already."""
        if self.files:
            return self
        named = replace(self, destination=self.destination.named(name))
        settings, options = named._settings, self.destination.options
        template: Files = {}
        if options.template:
            folder = str(options.template).strip()
            template = render_template(settings, folder, options.trust_remote_code)
        base = {**render_tree(settings), **template}
        manifest = with_generator(base.pop(MANIFEST), settings, ())
        files = {**base, MANIFEST: manifest}
        if settings.has_model:
            files[MODEL_CONFIG] = dump_config(self.facts.source).encode()
            if examples := self.facts.source.examples:
                files[EXAMPLES] = dump_examples(examples)
        return replace(named, files=files, lock=Lock(base, template))

    @property
    def _settings(self) -> Settings:
        destination, options = self.destination, self.destination.options
        if destination.project:
            return Settings.of(destination.project)
        return Settings(
            name=str(destination.name),
            backend=destination.backend,
            model=self.facts.source.name,
            description=options.description.strip(),
            author=options.author.strip(),
            license=options.license.strip(),
            has_model=not isinstance(self.facts, NoModel),
        )


def start_draft(destination: Destination, original: Original | None = None) -> Draft:
    project, options = destination.project, destination.options
    if project and project.has_model == bool(original):
        kind = "a model of Transformers" if project.has_model else "code that --from named"
        raise UsageError(
            f"{project.name} is a project for {kind}, and this kernel isn't.",
            "Start another project with --out.",
        )
    if original:
        empty = Draft(destination, NoModel(Originals(original.name, project)))
        return _opened(empty, project) if project else empty
    typed = str(options.model).strip() if options.model else None
    trust = options.trust_remote_code
    if project:
        source = own_model(project, typed, trust_remote_code=trust)
    else:
        source = resolve_model(typed, trust_remote_code=trust)
    if options.inputs:
        source = with_examples(source, options.inputs)
    empty = Draft(destination, Facts(source, typed, str(options.inputs or "").strip() or None))
    return _opened(empty, project) if project else empty


def _opened(empty: Draft, project: Project) -> Draft:
    """An older project is updated first, since today's ops need today's support files."""
    read_sources(project)  # reports a syntax error with its file and line
    files = read_project(project)
    lock = read_lock(project, files)
    if lock and is_current(project, lock):
        return replace(empty, on_disk=files, files=files, lock=lock)

    update = plan_update(project, files, empty.facts)
    if conflicts := update.merged.conflicts:
        raise UsageError(
            f"{project.name} needs an update before it takes another kernel, and the update "
            f"conflicts with your edits to {', '.join(conflicts)}.",
            f"Run `{command('update', project.root, *empty.facts.source.options)}`, resolve the "
            "conflicts, and add the kernel again.",
        )
    notes = (
        f"This also updates {project.name} to the templates of kernelgen {VERSION}.",
        *(f"{name} isn't updated, as you edited or import it." for name in update.merged.kept),
    )
    merged = update.merged.files
    return replace(empty, on_disk=update.read, files=merged, lock=update.lock, notes=notes)


def _uses(files: Files) -> tuple[Use, ...]:
    return read_uses(decoded(files.get("CARD.md", b""), "CARD.md"))
