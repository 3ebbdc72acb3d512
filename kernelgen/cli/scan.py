import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

import kernelgen

from ..core.commands import command
from .progress import progress_bar
from .shell import Inputs, Json, ModelArgument, TrustRemoteCode

if TYPE_CHECKING:
    from ..workflows.ranking import Part, Shares
    from ..workflows.scan import Finding, Scan

LEAST_SHOWN = 0.005  # a smaller part that no recipe covers gets no row


def scan(
    model: ModelArgument,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
    inputs: Inputs = None,
) -> None:
    """Show where a model's work lies, and which kernels can take it over."""
    with progress_bar():
        found = kernelgen.scan(model, inputs=inputs, trust_remote_code=trust_remote_code)
    if as_json:
        typer.echo(json.dumps(asdict(found), indent=2))
        return
    _show_parts(found)
    ready = [finding for finding in found.findings if finding.recipe]
    if ready:
        typer.secho("Recipes that fit:", bold=True)
    for finding in ready:
        target = "" if finding.target == finding.recipe else f"{finding.target}: "
        typer.echo(f"  {target}{_summary(finding)}")
        typer.secho(f"    {finding.command}", fg="cyan")
    _show_refusals(found)
    if found.quantization:
        typer.echo(f"\n{found.quantization}")

    options = [
        *(("--inputs", inputs) if inputs else ()),
        *["--trust-remote-code"] * trust_remote_code,
    ]
    typer.echo()
    if ready:
        _suggest("One package for the whole model", "optimize", model.strip(), *options)
    own = ("new", "my-op", "--replaces", "CLASS", "--model", model.strip())
    _suggest("A kernel of your own for a part", *own, *options)


def _suggest(purpose: str, *words: Any) -> None:
    typer.echo(f"{purpose}: {typer.style(command(*words), fg='cyan')}")


def _show_refusals(found: "Scan") -> None:
    """Why a recipe doesn't fit a chain, or a part that nothing else covers."""
    bare = {part.name for part in found.parts if _is_shown(part) and not part.recipes}
    # An encoder and its decoder often give the same target.
    refused = {
        finding.target: _summary(finding)
        for finding in found.findings
        if not finding.command
        and (finding.target in bare or " + " in finding.target or not found.parts)
    }
    if refused:
        typer.secho("Recipes that don't:", bold=True)
    for target, reason in refused.items():
        typer.echo(f"  {reason if reason.startswith(target) else f'{target}: {reason}'}")


def _show_parts(found: "Scan") -> None:
    if found.untouched is None:
        return
    rows = [
        (f"{part.name}{f' ({part.count})' * (part.count > 1)}", _percents(part), _cover(part))
        for part in filter(_is_shown, found.parts)
    ]
    total = "Left untouched"
    width = max(len(total), *(len(name) for name, _, _ in rows))
    typer.echo(f"Where the work of {found.model} lies, in one forward pass:\n")
    typer.secho(f"{'Part':{width}}  Work  Bytes  Arithmetic  Launches  Covered by", bold=True)
    for name, percents, cover in rows:
        typer.echo(f"{name:{width}}{percents}  {cover}")
    typer.secho(f"{total:{width}}{_percents(found.untouched)}\n", bold=True)


def _is_shown(part: "Part") -> bool:
    return bool(part.recipes) or part.work >= LEAST_SHOWN


def _percents(shares: "Shares") -> str:
    return f"{shares.work:6.0%}{shares.bytes:7.0%}{shares.arithmetic:12.0%}{shares.launches:10.0%}"


def _cover(part: "Part") -> str:
    if part.recipes:
        return typer.style(", ".join(part.recipes), fg="green")
    return f"- (left to {part.other_kernel})" if part.other_kernel else "-"


def _summary(finding: "Finding") -> str:
    saved = finding.launches_saved
    text = finding.reason or f"{finding.recipe}{f', {saved} fewer launches a token' * bool(saved)}."
    if finding.decode_share is None:
        return text
    return f"{text} {finding.decode_share:.0%} of decode, {finding.prefill_share:.0%} of prefill."
