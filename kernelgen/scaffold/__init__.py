"""`new` and `fuse`: plan a kernel, render it, prove it on the twin, and only then write it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ..core.errors import UsageError, suggest
from ..core.origin import Origin
from ..core.project import StrPath
from ..plan.formats import parse_formats
from ..plan.names import class_name, package_name
from ..plan.selectors import EXAMPLE, parse_selectors
from ..plan.spec import Request
from ..plan.transforms import parse_merges, parse_renames
from ..recipes.catalog import find_recipe, recipes
from .destination import ProjectOptions, Written, find_destination

__all__ = ["Written", "fuse", "new"]


def new(
    name: str,
    *,
    replaces: str | None = None,
    model: StrPath | None = None,
    backend: str | None = None,
    out: StrPath | None = None,
    rename: Sequence[str] = (),
    merge: Sequence[str] = (),
    stateless: bool = False,
    keep_projections: bool = False,
    description: str = "",
    author: str = "",
    license: str = "Apache-2.0",
    template: StrPath | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    blank: bool = False,
    inputs: StrPath | None = None,
    quantized: Sequence[str] = (),
    from_: StrPath | None = None,
    example: StrPath | None = None,
) -> Written:
    """Write a kernel for one class: by the recipe `name`, or else from the code of `replaces`.

    `from_` names a class or a function of yours instead, as `FILE.py:OBJECT` or
    `package.module:OBJECT`. Its file, or `example`, defines `get_init_inputs` and `get_inputs`.
    `blank` derives nothing from that code, and leaves the kernel for you to write.
    `quantized` names formats of weights to read, for a model that is quantised as it loads.
    Inside a project, or with `out` naming one, the kernel is added to it.
    """
    origin = None if from_ is None else Origin.parse(from_, example)
    if example is not None and not origin:
        raise UsageError("--example goes with --from.", "For a model's inputs, use --inputs.")
    for_models = {
        "--replaces": replaces,
        "--model": model,
        "--inputs": inputs,
        "--rename": rename,
        "--merge": merge,
        "--keep-projections": keep_projections,
        "--quantized": quantized,
    }
    if origin and (flag := next(filter(for_models.get, for_models), None)):
        raise UsageError(f"{flag} is for a model of Transformers.", "Leave it out, or --from.")
    recipe = None if origin else find_recipe(name)
    if recipe and recipe.command == "fuse":
        raise UsageError(f"{recipe.name} is a fusion.", f"Try: {EXAMPLE}")
    if recipe and (rename or merge):
        raise UsageError(
            f"The {recipe.name} recipe lays out its own parameters.",
            "Leave out --rename and --merge, or give the kernel a name of your own.",
        )
    if recipe and blank:
        raise UsageError(
            "--blank is for a kernel with a name of your own.",
            "Leave it out, or try: kernelgen new my-op --replaces CLASS --blank",
        )
    if not (recipe or replaces or origin):
        known = [r.name for r in recipes() if r.command == "new" and not r.last_resort]
        raise UsageError(
            f"There is no recipe {name.strip()!r}. {suggest(name.strip(), known)}",
            "For a kernel of your own, add --replaces CLASS, or --from FILE.py:OBJECT.",
        )
    if (formats := parse_formats(quantized)) and not (recipe and recipe.reads_formats):
        raise UsageError(
            "Only a whole layer and a mixture's experts read quantised weights.",
            f"Leave out --quantized, or try: kernelgen new decoder-layer --quantized {formats[0]}",
        )
    request = Request(
        name=None if recipe else class_name(name),
        replaces=replaces.strip() if replaces else None,
        renames=parse_renames(rename),
        merges=parse_merges(merge),
        stateless=stateless and not origin,
        quantized=formats,
        keep_projections=keep_projections,
    )
    options = ProjectOptions(
        model, backend, description, author, license, template, trust_remote_code, inputs
    )
    destination = find_destination(out, recipe.name if recipe else package_name(name), options)

    if origin:
        for file in (origin.file, origin.example):
            origin.path(file, Path.cwd())
        kernels = destination.project.kernels if destination.project else ()
        if any(kernel.request.get("name") == request.name for kernel in kernels):
            raise UsageError(f"The project has a kernel named {name} already.", "Choose another.")

    # These bring torch, which the errors above needn't wait for.
    from ..model.original import load_original
    from .draft import start_draft

    if origin:
        request = replace(request, original=load_original(origin, Path.cwd()))
    chosen = [recipe] if recipe else [r for r in recipes() if r.command == "new" and r.last_resort]
    if blank or destination.backend != "triton":
        chosen = chosen[-1:]  # the scaffold, with nothing derived
    return start_draft(destination, request.original).with_kernel(chosen, request).write(dry_run)


def fuse(
    selectors: Sequence[str],
    *,
    name: str | None = None,
    model: StrPath | None = None,
    backend: str | None = None,
    out: StrPath | None = None,
    keep_projections: bool = False,
    description: str = "",
    author: str = "",
    license: str = "Apache-2.0",
    template: StrPath | None = None,
    dry_run: bool = False,
    trust_remote_code: bool = False,
    inputs: StrPath | None = None,
) -> Written:
    """Write one kernel for a chain of sibling modules, each given as `CLASS:PATH`.

    `name` names the project; for a kernel that is added to one, it names the layer.
    """
    parsed = parse_selectors(selectors)
    options = ProjectOptions(
        model, backend, description, author, license, template, trust_remote_code, inputs
    )
    destination = find_destination(out, package_name(name) if name else None, options)

    from ..plan.chain import find_chain
    from ..plan.selectors import resolve_siblings
    from .draft import start_draft

    draft = start_draft(destination)
    request = Request(
        name=class_name(name) if name and destination.project else None,
        chain=find_chain(draft.facts, *resolve_siblings(draft.facts, parsed)),
        keep_projections=keep_projections,
    )
    chosen = [recipe for recipe in recipes() if recipe.command == "fuse"]
    return draft.with_kernel(chosen, request).write(dry_run)
