import json
from dataclasses import asdict
from typing import TYPE_CHECKING

import typer

import kernelgen

from .shell import Json, ModelArgument, TrustRemoteCode

if TYPE_CHECKING:
    from ..survey import Finding


def scan(
    model: ModelArgument, trust_remote_code: TrustRemoteCode = False, as_json: Json = False
) -> None:
    """List what kernels can replace in a model, and why the rest can't be."""
    found = kernelgen.scan(model, trust_remote_code=trust_remote_code)
    if as_json:
        typer.echo(json.dumps(asdict(found), indent=2))
        return
    ready = [finding for finding in found.findings if finding.recipe]
    # An encoder and its decoder often give the same line.
    others = list({(f.target, f.reason): f for f in found.findings if not f.recipe}.values())
    for title, findings in (("Recipes that fit", ready), ("No recipe", others)):
        if findings:
            typer.secho(f"{title}:", bold=True)
        for finding in findings:
            typer.echo(f"  {finding.target}: {_summary(finding)}")
            if finding.command:
                typer.secho(f"    {finding.command}", fg="cyan")


def _summary(finding: "Finding") -> str:
    text = finding.reason or f"{finding.recipe}, {finding.launches_saved} fewer launches a token."
    if finding.decode_share is None:
        return text
    return f"{text} {finding.decode_share:.0%} of decode, {finding.prefill_share:.0%} of prefill."
