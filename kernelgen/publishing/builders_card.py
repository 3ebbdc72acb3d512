"""The card of a kernel-builder project, whose CARD.md is a Jinja template or is missing."""

from contextlib import suppress
from dataclasses import replace

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

from ..builder.settings import read_settings
from ..core.card import find_snippet, with_snippet
from ..core.errors import UsageError
from ..core.project import Project
from ..hub.licenses import card_license
from .interface import Interface, Layer, Unreadable, read_interface
from .release import Release


def with_rendered_card(
    release: Release, project: Project, repo_id: str, snippet: str | None
) -> Release:
    """`release` with the card that kernel-builder would make, and `snippet` as its mapping."""
    card = release.card
    if project.card.exists():
        try:
            environment = SandboxedEnvironment(keep_trailing_newline=True, trim_blocks=True)
            card = environment.from_string(card).render(_variables(release, project, repo_id))
        except TemplateError as error:
            raise UsageError(
                f"{project.card} isn't a template that can be filled in: {error}.",
                "Put literal braces between {% raw %} and {% endraw %}.",
            ) from None
        card = card.replace(f"\nlicense: {project.license}\n", f"\n{_license(project)}", 1)
    else:
        card = f"---\nlibrary_name: kernels\n{_license(project)}---\n\n# {project.name}\n{card}"
    if snippet and find_snippet(card):
        card = with_snippet(card, snippet)
    elif snippet:
        card = f"{card.rstrip()}\n\n## Use with Transformers\n\n```python\n{snippet}```\n"
    return replace(release, card=card)


def _license(project: Project) -> str:
    """build.toml has an SPDX id, and the Hub takes only its own names."""
    return f"{card_license(project.license).rstrip()}\n"


def _is_module(layer: Layer) -> bool:
    """layers.py often imports autograd functions, which have a `forward` too."""
    forward = layer.methods.get("forward")
    return forward is not None and any(argument.name == "self" for argument in forward.arguments)


def _variables(release: Release, project: Project, repo_id: str) -> dict[str, object]:
    interface = Interface({}, {})
    with suppress(Unreadable):  # the template then lists no functions
        variant = release.variants[0]
        interface = read_interface(lambda path: release.files.get(f"build/{variant}/{path}"))
    general = read_settings(project).tables.table("general")
    return {
        "repo_id": repo_id,
        "version": release.version,
        "license": project.license,
        "functions": [name for name in interface.exports if name != "layers"],
        "layers": [name for name, layer in interface.layers.items() if _is_module(layer)],
        "has_benchmark": any(path.startswith("benchmarks/") for path in release.files),
        "upstream": general.text("upstream"),
        "source": general.text("source"),
    }
