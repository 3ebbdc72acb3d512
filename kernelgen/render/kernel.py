"""Adding one kernel to a project's files. A new project is an empty one, added to."""

import functools
from collections.abc import Iterator

import jinja2
import tomlkit

from ..card import Use, find_snippet, quoted, write_snippet
from ..errors import UsageError
from ..paths import RECIPES
from ..plan.names import module_name
from ..plan.spec import KernelSpec
from ..project import MANIFEST
from .bodies import native_bodies, python_bodies
from .markdown import add_items
from .python import formatted, merge_layers, tidy
from .tree import Files

_HEADER = '''"""The layers that Transformers loads.

A kernel class holds only `forward`. Its `...Layout`, if it has one, owns the parameters.
"""

'''


def add_kernel(
    files: Files, spec: KernelSpec, uses: tuple[Use, ...], auto_class: str
) -> dict[str, bytes]:
    """The files that are new or changed. `uses` is the whole mapping, with this kernel in it."""

    def read(name: str) -> str:
        return files[name].decode("utf-8-sig").replace("\r\n", "\n")

    manifest, build = tomlkit.parse(read(MANIFEST)), tomlkit.parse(read("build.toml"))
    general = build.unwrap()["general"]
    module = general["name"].strip().replace("-", "_")
    backend = str(manifest["backend"]).strip().lower()
    package = f"torch-ext/{module}"

    layers = _render(spec, "layers", module)
    path = f"{package}/layers.py"
    edited = {path: merge_layers(read(path), layers, module) if path in files else _HEADER + layers}

    bodies = python_bodies(spec.ops, backend, users=[layers])
    added = {f"{package}/{name}": text for name, text in bodies.items()}
    for kind in ("test", "benchmark"):
        if (RECIPES / spec.recipe.folder / f"{kind}.py.jinja").exists():
            added[f"{kind}s/{kind}_{module_name(spec.layer)}.py"] = _render(spec, kind, module)
    if backend == "cuda":
        native = {f"csrc/{name}": text for name, text in native_bodies(spec.ops).items()}
        added |= native
        edited["build.toml"] = _with_sources(build, [n for n in native if n not in files])

    entry = tomlkit.dumps({"kernel": [{"layer": spec.layer, "recipe": spec.recipe.name}]})
    edited[MANIFEST] = f"{read(MANIFEST).rstrip()}\n\n{entry}"

    snippet = write_snippet(
        uses,
        repo_id=general.get("hub", {}).get("repo-id", f"your-name/{general['name']}").strip(),
        version=general["version"],
        model=str(manifest["model"]).strip(),
        auto_class=auto_class,
    )
    edited["CARD.md"] = _card(read("CARD.md"), spec, formatted(snippet))
    if "README.md" in files:
        places = _places(spec, package, added, backend)
        edited["README.md"] = add_items(read("README.md"), "Where to edit", places)

    changes = {name: text for name, text in added.items() if name not in files} | edited
    return {name: _encoded(text, like=files.get(name, b"")) for name, text in changes.items()}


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


def _card(card: str, spec: KernelSpec, snippet: str) -> str:
    old = find_snippet(card)
    if old is None:
        raise UsageError("CARD.md has lost its KernelConfig snippet.", "Put it back.")
    card = add_items(card.replace(old, snippet, 1), "Kernels", [f"`{spec.layer}` {spec.summary}"])
    return add_items(card, "Limits", spec.limits)


def _places(spec: KernelSpec, package: str, added: dict[str, str], backend: str) -> Iterator[str]:
    for name in spec.ops.values():
        folder = f"{package}/{name}/"
        for path in added:
            if path.startswith(folder) and path.endswith("kernel.py"):
                what = "calls the CUDA code in `csrc/`" if backend == "cuda" else "Triton code"
                yield f"`{path}`: {what}. Start here to make it faster."
        if f"{folder}reference.py" in added:
            yield f"`{folder}reference.py`: the same maths in PyTorch. Keep the two equal."


def _with_sources(build: tomlkit.TOMLDocument, names: list[str]) -> str:
    binding, kernels = build["torch"], next(iter(build["kernel"].values()))
    for name in names:
        table = kernels if name.endswith((".cu", ".cuh")) else binding
        table["src"].multiline(True).append(name)
    return tomlkit.dumps(build)


def _encoded(text: str, like: bytes) -> bytes:
    """With the line endings that the owner's editor gave the file."""
    return (text.replace("\n", "\r\n") if b"\r\n" in like else text).encode()
