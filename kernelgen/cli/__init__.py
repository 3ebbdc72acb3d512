"""The command line: one file a command, each one call into `kernelgen`."""

import gc

import typer

from ..core.generator import VERSION
from . import bench, build, check, derive, doctor, fuse, new, optimize, push, scan, tune, update
from .shell import Commands

# The locals of a traceback can hold the Hub token.
app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_show_locals=False
)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"kernelgen {VERSION}")
        raise typer.Exit


@app.callback()
def main(
    debug: bool = typer.Option(False, "--debug", help="Show the traceback of an error."),
    version: bool = typer.Option(
        False, "--version", callback=_show_version, help="Show the version."
    ),
) -> None:
    """Write, check and publish fast kernels that stock Transformers loads.

    Start with `kernelgen optimize MODEL`. It needs no GPU and no weights.
    """
    gc.set_threshold(50_000)  # importing Torch makes millions of objects, and no garbage


app.command()(optimize.optimize)
app.command()(scan.scan)
app.command()(new.new)
app.command()(fuse.fuse)
app.command()(derive.derive)
app.command()(build.build)
app.command()(check.check)
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(push.push)
app.command()(update.update)
app.command()(doctor.doctor)
