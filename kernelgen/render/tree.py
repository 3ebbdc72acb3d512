"""A project with no kernel yet, from our cookiecutter template and, optionally, the user's."""

import shutil
import tempfile
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from subprocess import CalledProcessError

from cookiecutter.exceptions import CookiecutterException
from cookiecutter.generate import generate_context, generate_files
from cookiecutter.prompt import prompt_for_config
from cookiecutter.repository import determine_repo_dir, is_repo_url
from jinja2 import TemplateError

from ..core.card import quoted
from ..core.errors import UsageError, one_line
from ..core.files import Files
from ..core.paths import PROJECT_TEMPLATE
from ..core.project import Project, require_text
from ..hub.licenses import card_license
from .markdown import as_text
from .python import formatted


@dataclass(frozen=True)
class Settings:
    name: str
    backend: str
    model: str
    description: str
    author: str
    license: str
    has_model: bool = True

    def __post_init__(self) -> None:
        for key, value in self.text.items():
            require_text(value, f"The project's {key}")

    @classmethod
    def of(cls, project: Project) -> "Settings":
        return cls(**{field.name: getattr(project, field.name) for field in fields(cls)})

    @property
    def text(self) -> dict[str, str]:
        return {key: value for key, value in asdict(self).items() if key != "has_model"}

    @property
    def module(self) -> str:
        return self.name.replace("-", "_")

    @property
    def package(self) -> str:
        return f"torch-ext/{self.module}"


def render_tree(settings: Settings) -> Files:
    return {
        path: formatted(data.decode()).encode() if path.endswith(".py") else data
        for path, data in _bake(PROJECT_TEMPLATE, settings, run_hooks=False).items()
    }


def render_template(settings: Settings, template: str, trust_remote_code: bool) -> Files:
    """The user's template. Its files replace ours, so it needs only those that differ."""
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
            return _bake(Path(folder), settings, run_hooks=trust_remote_code)
        except (CookiecutterException, TemplateError, CalledProcessError) as error:
            raise UsageError(
                f"Can't render the template at {template} ({one_line(error)}).",
                "Name a cookiecutter template: a folder or a git URL with a cookiecutter.json.",
            ) from error


def _bake(folder: Path, settings: Settings, run_hooks: bool) -> dict[str, bytes]:
    names = {"name": settings.name, "module": settings.module, "backend": settings.backend}
    context = generate_context(str(folder / "cookiecutter.json"), extra_context=names)
    # Cookiecutter renders its variables as templates, so the user's text is added afterwards.
    text = settings.text
    context["cookiecutter"] = {
        **prompt_for_config(context, no_input=True),
        **text,
        **names,
        "has_model": settings.has_model,
        "quoted": {key: quoted(value) for key, value in text.items()},
        "card_license": card_license(settings.license),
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
