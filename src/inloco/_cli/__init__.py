"""The `inloco` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from inloco._base.errors import InlocoError
from inloco._base.version import __version__
from inloco._cli.terminal import printable

application = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
# Faults in the files are ours to report, in one line.
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", readable=False, help="An ONNX file.")]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"inloco {__version__}")
        raise typer.Exit


@application.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run and inspect ONNX models."""


@application.command()
def run(
    model: ModelPath,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="NAME=FILE",
            help="An input from a .npy or .npz file. A .npz file alone feeds all its arrays by name.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.npz", readable=False, help="Save the outputs here."),
    ] = None,
    threads: Annotated[int | None, typer.Option(metavar="N", help="By default, one for each core.")] = None,
    check_numerics: Annotated[
        bool, typer.Option("--check-numerics", help="Stop at the first node that makes a NaN or Inf.")
    ] = False,
    check_nan: Annotated[bool, typer.Option("--check-nan", help="The same, but let Inf pass.")] = False,
    unchecked: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Exempt a node, input or operator type.")
    ] = None,
) -> None:
    """Run a model, and print each output's name, type, shape and range."""
    from inloco._cli.run import run_model

    checking: bool | Literal["nan"] = check_numerics or ("nan" if check_nan else False)
    run_model(
        model,
        inputs or [],
        output,
        {"threads": threads, "check_numerics": checking, "unchecked": unchecked or []},
    )


@application.command()
def info(model: ModelPath) -> None:
    """Print a model's inputs, outputs, operators and weights, and what it needs that inloco lacks."""
    from inloco._cli.info import describe_model

    describe_model(model)


def main() -> None:
    try:
        application(prog_name="inloco")
    except (InlocoError, MemoryError) as error:
        typer.echo(f"inloco: {printable(str(error) or 'out of memory')}", err=True)
        raise SystemExit(1) from None
