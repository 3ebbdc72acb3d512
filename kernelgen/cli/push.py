import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import kernelgen

from .progress import progress_bar
from .shell import Folder, Json, Model, TrustRemoteCode, Uses, on_project

if TYPE_CHECKING:
    from ..publishing.publish import Push


def push(
    repo: Annotated[
        str | None,
        typer.Argument(
            metavar="[OWNER/REPO]", help="The repo's id or URL. Default: the one last pushed to."
        ),
    ] = None,
    folder: Folder = None,
    private: Annotated[
        bool, typer.Option("--private", help="Create a private repo; refuse a public one.")
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check, and list the changes without making them.")
    ] = False,
    create_pr: Annotated[
        bool, typer.Option("--create-pr", help="Open a pull request against an existing version.")
    ] = False,
    version: Annotated[
        int | None,
        typer.Option(metavar="N", help="Publish as this version, and save it in build.toml."),
    ] = None,
    overwrite_readme: Annotated[
        bool, typer.Option("--overwrite-readme", help="Replace a README edited on the Hub.")
    ] = False,
    allow_unportable: Annotated[
        bool,
        typer.Option("--allow-unportable", help="Publish a binary that older Linux can't load."),
    ] = False,
    timeout: Annotated[
        float | None, typer.Option(metavar="S", help="Seconds for one case of the check.")
    ] = None,
    model: Model = None,
    use: Uses = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Check a project, then publish it to the Hugging Face Hub."""
    if repo and folder is None and Path(repo).is_dir() and not re.fullmatch(r"\w[^/]*/[^/]+", repo):
        folder, repo = Path(repo), None

    @progress_bar(keep_lines=True)
    def run(project: Path | None) -> "Push":
        return kernelgen.push(
            repo,
            project,
            private=private,
            dry_run=dry_run,
            create_pr=create_pr,
            version=version,
            overwrite_readme=overwrite_readme,
            allow_unportable=allow_unportable,
            timeout=timeout,
            model=model,
            use=use or (),
            trust_remote_code=trust_remote_code,
        )

    pushed = on_project(run, folder)
    typer.echo(json.dumps(asdict(pushed), indent=2) if as_json else _summary(pushed))


def _summary(pushed: "Push") -> str:
    target = f"{pushed.repo_id} v{pushed.version}"
    if pushed.status == "pull-request":
        return f"Proposed as a pull request against {target}: {pushed.url}"
    if pushed.status == "dry-run":
        files = {"add": pushed.added, "change": pushed.changed, "delete": pushed.deleted}
        lines = [f"  {verb:6} {path}" for verb, paths in files.items() for path in paths]
        if pushed.main_readme == "updated":
            lines.append("  write  README.md on main")
        return "\n".join([f"A push to {target} would:", *(lines or ["  change nothing"])])
    done = f"Published {target}" if pushed.status == "published" else f"{target} is up to date"
    return f"{done}: {pushed.url}\n\n{pushed.snippet or ''}".rstrip()
