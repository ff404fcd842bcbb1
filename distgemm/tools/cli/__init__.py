"""The `distgemm` command. Commands import torch only when they run, so that it starts at once."""

import sys
from typing import Annotated

import typer

from ...errors import DistGemmError
from ...launch import LaunchError
from ...launch.abort import whole_program
from .. import VERSION
from .bench import bench
from .compare import compare
from .compile import compile_kernels
from .doctor import doctor
from .explain import explain
from .run import run
from .serve import serve
from .study import study
from .tune import tune

app = typer.Typer(
    help="Tensor-parallel GEMM that overlaps communication with computation.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # whose help shows a value beside flags that take none
)

# Everything after the script's name belongs to the script.
app.command(context_settings={"allow_interspersed_args": False})(run)
app.command()(bench)
app.command()(doctor)
app.command()(explain)
app.command()(tune)
app.command("compile")(compile_kernels)
app.command()(study)
app.command()(compare)
app.command()(serve)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"distgemm {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


@whole_program()
def main() -> None:
    """Run the command line. A user's mistake ends it with one line and status 2."""
    try:
        app(prog_name="distgemm")
    except (ValueError, LaunchError, DistGemmError) as error:
        # One write, so that the lines of several ranks do not mix.
        sys.stderr.write(f"distgemm: error: {' '.join(str(error).split())}\n")
        sys.exit(2)
