import json
from dataclasses import asdict
from typing import Annotated

import typer

import kernelgen

from .shell import Folder, Json, Model, TrustRemoteCode, Uses, on_project


def bench(
    folder: Folder = None,
    model: Model = None,
    shapes: Annotated[
        list[str] | None,
        typer.Option(
            "--shape",
            metavar="SHAPE",
            help="Time just this case: ROWS, ROWSxWIDTH for a norm, or ROWSxHIDDENxINTERMEDIATE "
            "for an MLP. Add +backward for both passes. Repeatable.",
        ),
    ] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Time just layers, model, or of the model: generate, prefill, decode, train, "
            "static. Only when named: lora, lora-decode, autocast. Add :BATCH or :BATCHxTOKENS for "
            "other sizes. Repeatable.",
        ),
    ] = None,
    peers: Annotated[
        list[str] | None,
        typer.Option(
            "--peer",
            metavar="NAME",
            help="Compare with just these, beside stock eager: eager, compile, liger, torch, "
            "compile-model. Default: all but the last, which takes minutes. Repeatable.",
        ),
    ] = None,
    quantized: Annotated[
        str | None,
        typer.Option(metavar="FORMAT", help="Quantise the whole model to nf4, w4a16 or fp8."),
    ] = None,
    use: Uses = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Time a project's kernels on the GPU, against stock eager, torch.compile and Liger."""
    from ..benchmark.table import table

    results = on_project(
        lambda project: kernelgen.bench(
            project,
            model=model,
            shapes=shapes or (),
            only=only or (),
            peers=peers or (),
            quantized=quantized,
            use=use or (),
            trust_remote_code=trust_remote_code,
        ),
        folder,
    )
    typer.echo(json.dumps(asdict(results), indent=2) if as_json else table(results))
    if not results.ok:
        raise typer.Exit(1)
