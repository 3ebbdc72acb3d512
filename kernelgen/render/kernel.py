"""Adding one kernel to a project's files. A new project starts as one with no kernel."""

import ast
import builtins
import functools
import keyword
from collections.abc import Iterator
from itertools import product

import jinja2
import tomlkit

from ..core.card import Use, quoted
from ..core.errors import UsageError
from ..core.files import Files, decoded, encoded
from ..core.paths import PACKAGE_TEMPLATE, RECIPES
from ..model.hub_defaults import default_repos
from ..plan.facts import Facts
from ..plan.names import module_name
from ..plan.spec import KernelSpec
from .bodies import FRONT, SUPPORT, bodies
from .kernel_tests import kernel_tests
from .markdown import add_items
from .python import merge_layers, tidy
from .snippet import with_export, with_kernels_table, with_one_line, with_plain_use, with_uses
from .tree import Settings

_HEADER = '''"""The layers that Transformers loads.

A kernel class holds only `forward`. Its `...Layout`, if it has one, owns the parameters.
"""

'''
_PLAIN_HEADER = '''"""The package's layers and functions.

A layer holds only `forward`, which runs on a module of the class that it replaces.
"""

'''


def add_kernel(
    files: Files, spec: KernelSpec, uses: tuple[Use, ...], settings: Settings, facts: Facts
) -> dict[str, bytes]:
    """The files that are new or changed. `uses` is the whole mapping, with this kernel in it."""

    def read(name: str) -> str:
        return decoded(files[name], name)

    package, module = settings.package, settings.module
    layers = render_layers(spec, module)
    path = f"{package}/layers.py"
    header = _HEADER if settings.has_model else _PLAIN_HEADER
    edited = {path: merge_layers(read(path), layers, module) if path in files else header + layers}

    shipped = bodies(layers, spec.own_files, settings.backend, FRONT[settings.has_model])
    added = {project_path(name, package): text for name, text in shipped.items()}
    for each, kind in product(filter(None, (spec, spec.hosted)), ("test", "benchmark")):
        if (RECIPES / each.recipe.folder / f"{kind}.py.jinja").exists():
            stem = module_name(each.name if each.is_function else each.layer)
            added[f"{kind}s/{kind}_{stem}.py"] = _render(each, kind, module)
    if settings.backend == "triton":
        added |= {f"tests/{name}": text for name, text in kernel_tests(shipped, module).items()}
    build = tomlkit.parse(read("build.toml"))
    if settings.backend == "cuda":
        native = [name for name in added if name.startswith("csrc/") and name not in files]
        edited["build.toml"] = _with_sources(build, native)

    general, front = build.unwrap()["general"], f"{package}/__init__.py"
    if settings.has_model:
        inherited, auto_class = default_repos(facts.skeleton.model), facts.source.auto_class
        is_own = facts.source.has_own_code
        card = with_uses(read("CARD.md"), uses, general, settings, auto_class, inherited, is_own)
        if b"KERNELS = " in files.get(front, b""):  # not if it is replaced
            edited[front] = with_kernels_table(read(front), uses)
            card = with_one_line(card, is_first=len(uses) == 1, moves=bool(spec.rules))
    else:
        card = with_plain_use(read("CARD.md"), spec.use, general, settings, spec.is_function)
        edited[front] = with_export(read(front), spec.use, spec.is_function)
    card = add_items(card, "Kernels", [f"`{spec.layer}` {spec.summary}"])
    edited["CARD.md"] = add_items(card, "Limits", spec.limits)
    if "README.md" in files:
        places = _places(package, shipped)
        edited["README.md"] = add_items(read("README.md"), "Where to edit", places)

    changes = {name: text for name, text in added.items() if name not in files} | edited
    return {name: encoded(text, like=files.get(name, b"")) for name, text in changes.items()}


def project_path(shipped: str, package: str) -> str:
    """Where a project keeps the file that is at `shipped` in the package template."""
    return f"csrc/{shipped.rpartition('/')[2]}" if "/cuda/" in shipped else f"{package}/{shipped}"


def render_layers(spec: KernelSpec, module: str) -> str:
    """This kernel's part of `layers.py`."""
    name = spec.layer
    if not name.isidentifier() or keyword.iskeyword(name) or hasattr(builtins, name):
        raise UsageError(f"A Python class can't be named {name!r}.", "Choose another name.")
    own = _render(spec, spec.layers_template, module)
    return merge_layers(_render(spec.hosted, "layers", module), own, module) if spec.hosted else own


@functools.cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(RECIPES),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["quoted"] = quoted
    return environment


def _render(spec: KernelSpec, kind: str, module: str) -> str:
    template = _templates().get_template(f"{spec.recipe.folder}/{kind}.py.jinja")
    source = template.render(spec.context, layer=spec.layer, rules=spec.rules, module=module)
    return tidy(source, module)


def _places(package: str, shipped: dict[str, str]) -> Iterator[str]:
    """Each op's folder, with the first line of its docstring."""
    for op in sorted({path.partition("/")[0] for path in shipped} - {SUPPORT}):
        front = f"{op}/__init__.py"  # which isn't shipped if only the op's other files are used
        source = shipped[front] if front in shipped else (PACKAGE_TEMPLATE / front).read_bytes()
        summary = (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        yield f"`{package}/{op}/`: {summary}"


def _with_sources(build: tomlkit.TOMLDocument, names: list[str]) -> str:
    binding, kernels = build["torch"], next(iter(build["kernel"].values()))
    for name in names:
        table = kernels if name.endswith((".cu", ".cuh")) else binding
        table["src"].multiline(True).append(name)
    return tomlkit.dumps(build)
