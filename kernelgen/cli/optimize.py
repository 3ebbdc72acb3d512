from pathlib import Path
from typing import Annotated

import typer

import kernelgen

from .check import show_report
from .outcome import show_outcome
from .progress import progress_bar
from .shell import Inputs, ModelArgument, Quantized, TrustRemoteCode

Train = Annotated[
    bool, typer.Option("--train", help="Add the fused loss, which trains in far less memory.")
]


def optimize(
    model: ModelArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The new project's folder. Default: MODEL-kernels."),
    ] = None,
    inputs: Inputs = None,
    trust_remote_code: TrustRemoteCode = False,
    train: Train = False,
    quantized: Quantized = None,
    verbose: Annotated[
        bool,
        typer.Option(
            "--verbose", "-v", help="Also show every check, every timing and the snippet."
        ),
    ] = False,
) -> None:
    """Write, check and time one package with every kernel that fits a model."""
    with progress_bar():
        result = kernelgen.optimize(
            model,
            out=out,
            inputs=inputs,
            train=train,
            trust_remote_code=trust_remote_code,
            quantized=quantized or (),
        )
    if verbose:
        from ..benchmark.table import table

        show_report(result.report, verbose=True)
        typer.echo(f"\n{table(result.speed)}\n" if result.speed else "")
        typer.echo(result.snippet)
    show_outcome(result)
    raise typer.Exit(0 if result.ok else 1)
