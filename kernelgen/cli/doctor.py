import json
from dataclasses import asdict

import typer

import kernelgen

from .shell import Json


def doctor(as_json: Json = False) -> None:
    """Show what this machine has, and what each missing piece would allow."""
    found = kernelgen.doctor()
    if as_json:
        typer.echo(json.dumps(asdict(found), indent=2))
        return
    width = max(len(piece.name) for piece in found.pieces)
    for piece in found.pieces:
        typer.secho(f"{piece.name:{width}}  {piece.detail}", fg=None if piece.found else "yellow")
        if not piece.found:
            typer.echo(f"{'':{width}}  Needed to {piece.allows}. {piece.fix}")
