"""The command line: one file a command, each one call into `kernelgen`."""

import typer

from . import bench, build, check, doctor, fuse, new, optimize, push, scan
from .shell import Commands

# The locals of a traceback can hold the Hub token.
app = typer.Typer(
    cls=Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_show_locals=False
)


@app.callback()
def main(
    debug: bool = typer.Option(False, "--debug", help="Show the traceback of an error."),
) -> None:
    """Write, check and publish fast kernels that stock Transformers loads."""


app.command()(optimize.optimize)
app.command()(scan.scan)
app.command()(new.new)
app.command()(fuse.fuse)
app.command()(build.build)
app.command()(check.check)
app.command()(bench.bench)
app.command()(push.push)
app.command()(doctor.doctor)
