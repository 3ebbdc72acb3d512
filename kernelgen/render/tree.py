"""A project with no kernel yet, from the cookiecutter template and any of a team's own."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from subprocess import CalledProcessError

from cookiecutter.exceptions import CookiecutterException
from cookiecutter.generate import generate_context, generate_files
from cookiecutter.prompt import prompt_for_config
from cookiecutter.repository import determine_repo_dir, is_repo_url
from jinja2 import TemplateError

from ..card import quoted
from ..errors import UsageError, one_line
from ..paths import TEMPLATES
from .markdown import as_text
from .python import formatted

Files = Mapping[str, bytes]


@dataclass(frozen=True)
class Settings:
    name: str
    backend: str
    model: str
    description: str
    author: str
    license: str

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")


def render_tree(settings: Settings, template: str | None, trust_remote_code: bool) -> Files:
    """`template` is laid over ours, so it needs only the files that differ."""
    files = {
        path: formatted(data.decode()).encode() if path.endswith(".py") else data
        for path, data in _bake(TEMPLATES / "project", settings, run_hooks=False).items()
    }
    if template is None:
        return files
    if is_repo_url(template) and not trust_remote_code:
        raise UsageError(
            f"Rendering the template at {template} runs its code.",
            "If you trust it, add --trust-remote-code.",
        )
    with tempfile.TemporaryDirectory() as clones:
        try:
            folder, _ = determine_repo_dir(template, {}, clones, checkout=None, no_input=True)
            if Path(folder, "hooks").is_dir() and not trust_remote_code:
                raise UsageError(
                    f"The template at {template} has hooks to run.",
                    "If you trust it, add --trust-remote-code.",
                )
            return {**files, **_bake(Path(folder), settings, run_hooks=trust_remote_code)}
        except (CookiecutterException, TemplateError, CalledProcessError) as error:
            raise UsageError(
                f"Can't render the template at {template} ({one_line(error)}).",
                "Name a cookiecutter template: a folder or a git URL with a cookiecutter.json.",
            ) from error


def _bake(folder: Path, settings: Settings, run_hooks: bool) -> dict[str, bytes]:
    names = {"name": settings.name, "module": settings.module, "backend": settings.backend}
    context = generate_context(str(folder / "cookiecutter.json"), extra_context=names)
    # Cookiecutter renders its variables as templates, so the user's text joins them only after.
    text = asdict(settings)
    context["cookiecutter"] = {
        **prompt_for_config(context, no_input=True),
        **text,
        **names,
        "quoted": {key: quoted(value) for key, value in text.items()},
        "markdown": {key: as_text(value) for key, value in text.items()},
    }
    with tempfile.TemporaryDirectory() as scratch:
        # pip leaves bytecode beside a template's Python files, which cookiecutter would render.
        caches = shutil.ignore_patterns("__pycache__", ".ruff_cache", ".git")
        template = shutil.copytree(folder, Path(scratch, "template"), ignore=caches)
        root = Path(generate_files(template, context, Path(scratch, "out"), accept_hooks=run_hooks))
        return {
            path.relative_to(root).as_posix().removesuffix(".jinja"): path.read_bytes()
            for path in sorted(root.rglob("*"))
            if path.is_file()
        }
