"""The `inloco` command."""

from collections.abc import Callable
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import Annotated, Literal

import typer

from inloco._base.errors import InlocoError
from inloco._base.version import __version__
from inloco._check import DEFAULT_TOLERANCE
from inloco._cli.images import ImageOptions
from inloco._cli.terminal import printable, showing_progress
from inloco._tracing.options import OptionKeywords
from inloco._tracing.trace import call_site

application = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
# Faults in the files are ours to report, in one line.
ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", readable=False, help="An ONNX or TFLite file.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        "-i",
        metavar="NAME=FILE",
        help="An image, or a .npy or .npz file. A .npz file alone feeds all its arrays by name.",
    ),
]
Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", "-s", metavar="NAME=1x3x224x224", help="The shape of an image, or of an input to make up."
    ),
]
Ranges = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        "-s",
        metavar="NAME=1:8x3x32:960x32:960",
        help="An input's sizes, each a number, FIRST:LAST or FIRST:LAST:STEP.",
    ),
]
TargetName = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="avx512, avx2 or baseline for x86-64; neon for AArch64."),
]
ImageShapes = Annotated[
    list[str] | None, typer.Option("--shape", "-s", metavar="NAME=1x3x224x224", help="The shape of an image.")
]
Fills = Annotated[
    list[str] | None,
    typer.Option("--fill", metavar="NAME=VALUE", help="The value of every element of an input to make up."),
]
Layout = Annotated[
    str | None, typer.Option(metavar="NCHW", help="The axes of an image, where the shape does not tell.")
]
Mean = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="Subtracted from an image's pixels, which run from 0 to 1."),
]
Std = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="Then divides them. Either may be one number.")
]
Bgr = Annotated[bool, typer.Option("--bgr", help="Put an image's blue channel first.")]
Signature = Annotated[str | None, typer.Option(metavar="NAME", help="One of a TFLite model's signatures.")]
Runs = Annotated[
    int | None, typer.Option(metavar="N", min=1, help="By default, as many as fit in two seconds.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print all the figures as JSON.")]
Threads = Annotated[int | None, typer.Option(metavar="N", help="By default, one for each core.")]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="cpu, cuda, opencl, or another name that `inloco devices` lists.")
]
CheckNumerics = Annotated[
    bool, typer.Option("--check-numerics", help="Stop at the first node that makes a NaN or Inf.")
]
CheckNan = Annotated[bool, typer.Option("--check-nan", help="The same, but let Inf pass.")]
Unchecked = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Exempt a node, input or operator type.")
]


class Peer(StrEnum):
    ONNXRUNTIME = "onnxruntime"
    LITERT = "litert"


class NarrowType(StrEnum):
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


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
    """Run, compile, export, check, inspect and time ONNX and TFLite models, and generate text."""


def _command(error_status: int = 1) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Makes a function a command, whose errors take one line."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        @wraps(function)
        def guarded(**arguments: object) -> None:
            try:
                function(**arguments)
            except (InlocoError, MemoryError) as error:
                # The line that called us is typer's, and means nothing to the user.
                message = str(error).replace(f" at {call_site()}", "") or "out of memory"
                typer.echo(f"inloco: {printable(message)}", err=True)
                raise SystemExit(error_status) from None

        # Left to itself, typer cuts the summary off at the end of a line.
        summary = (function.__doc__ or "").partition("\n")[0]
        return application.command(short_help=summary)(guarded)

    return register


def _load_options(
    device: str, threads: int | None, check_numerics: bool, check_nan: bool, unchecked: list[str] | None
) -> OptionKeywords:
    checking: bool | Literal["nan"] = check_numerics or ("nan" if check_nan else False)
    return {"device": device, "threads": threads, "check_numerics": checking, "unchecked": unchecked or []}


@_command()
def run(
    model: ModelPath,
    inputs: Inputs = None,
    shapes: ImageShapes = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE.npz", readable=False, help="Save the outputs here."),
    ] = None,
    layout: Layout = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    signature: Signature = None,
    device: Device = "cpu",
    threads: Threads = None,
    check_numerics: CheckNumerics = False,
    check_nan: CheckNan = False,
    unchecked: Unchecked = None,
) -> None:
    """Run a model, and print each output's name, type, shape and range."""
    from inloco._cli.feeds import Wishes
    from inloco._cli.run import run_model

    wishes = Wishes(inputs or [], shapes or [], [], ImageOptions(layout, mean, std, bgr))
    run_model(
        model, signature, wishes, output, _load_options(device, threads, check_numerics, check_nan, unchecked)
    )


@_command(error_status=2)
def check(
    model: ModelPath,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="[NAME=]PATH",
            help="An image, a .npy or .npz file, or a folder with one for each input set.",
        ),
    ] = None,
    dtype: Annotated[NarrowType | None, typer.Option(help="Also run it as it would be in this type.")] = None,
    fix: Annotated[
        Path | None,
        typer.Option(metavar="OUT.onnx", readable=False, help="Write and verify a mixed-precision model."),
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="T", help="The relative RMS error allowed in an output.")
    ] = DEFAULT_TOLERANCE,
    report: Annotated[
        Path | None,
        typer.Option(metavar="FILE.html", readable=False, help="Write a page with a plot and a table."),
    ] = None,
    is_full: Annotated[bool, typer.Option("--all", help="List every tensor and every finding.")] = False,
    as_json: AsJson = False,
    shapes: ImageShapes = None,
    layout: Layout = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    signature: Signature = None,
    threads: Threads = None,
) -> None:
    """Find and mend the nodes that make a NaN or fail in float16.

    The exit status is 0 if there is no fault or --fix has mended them, 1 for a fault, and 2 for bad input.
    """
    from inloco._cli.check import Request, check_model
    from inloco._cli.feeds import Wishes

    wishes = Wishes(inputs or [], shapes or [], [], ImageOptions(layout, mean, std, bgr))
    request = Request(model, signature, wishes, dtype and dtype.value, tolerance, threads, fix, report)
    raise typer.Exit(0 if check_model(request, as_json, is_full) else 1)


@_command()
def bench(
    model: ModelPath,
    inputs: Inputs = None,
    shapes: Shapes = None,
    fills: Fills = None,
    runs: Runs = None,
    against: Annotated[Peer | None, typer.Option(help="Time this runtime too, and compare results.")] = None,
    as_json: AsJson = False,
    layout: Layout = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    signature: Signature = None,
    device: Device = "cpu",
    threads: Threads = None,
    check_numerics: CheckNumerics = False,
    check_nan: CheckNan = False,
    unchecked: Unchecked = None,
) -> None:
    """Measure a model's load time, latency and memory."""
    from inloco._cli.bench import bench_model, print_json, print_tables
    from inloco._cli.feeds import Wishes

    options = _load_options(device, threads, check_numerics, check_nan, unchecked)
    wishes = Wishes(inputs or [], shapes or [], fills or [], ImageOptions(layout, mean, std, bgr))
    (print_json if as_json else print_tables)(
        bench_model(model, signature, wishes, options, runs, against.value if against else None)
    )


@_command()
def profile(
    model: ModelPath,
    inputs: Inputs = None,
    shapes: Shapes = None,
    fills: Fills = None,
    runs: Runs = None,
    rows: Annotated[int, typer.Option(metavar="N", min=0, help="List this many kernels; 0 lists all.")] = 25,
    in_order: Annotated[
        bool, typer.Option("--in-order", help="List kernels as they run, and not the slowest first.")
    ] = False,
    as_json: AsJson = False,
    trace: Annotated[
        Path | None,
        typer.Option(metavar="FILE.json", readable=False, help="Save one run as a Chrome trace."),
    ] = None,
    layout: Layout = None,
    mean: Mean = None,
    std: Std = None,
    bgr: Bgr = False,
    signature: Signature = None,
    device: Device = "cpu",
    threads: Threads = None,
    check_numerics: CheckNumerics = False,
    check_nan: CheckNan = False,
    unchecked: Unchecked = None,
) -> None:
    """Time each of a model's kernels."""
    from inloco._cli.feeds import Wishes
    from inloco._cli.profile import print_json, print_tables, profile_model

    options = _load_options(device, threads, check_numerics, check_nan, unchecked)
    wishes = Wishes(inputs or [], shapes or [], fills or [], ImageOptions(layout, mean, std, bgr))
    result = profile_model(model, signature, wishes, options, runs, trace)
    if as_json:
        print_json(result)
    else:
        print_tables(result, rows, in_order)


@_command()
def compile(
    model: ModelPath,
    shapes: Ranges = None,
    target: TargetName = None,
    signature: Signature = None,
    check_numerics: CheckNumerics = False,
    check_nan: CheckNan = False,
    unchecked: Unchecked = None,
) -> None:
    """Compile a model into the cache, so that later runs start at once."""
    from inloco._cli.compile import compile_model

    options = _load_options("cpu", None, check_numerics, check_nan, unchecked)
    compile_model(model, signature, shapes or [], target, options)


@_command()
def export(
    model: ModelPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", readable=False, help="The folder to write to.")
    ],
    shapes: Ranges = None,
    target: TargetName = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Starts the names of the files and functions."),
    ] = None,
    signature: Signature = None,
    check_numerics: CheckNumerics = False,
    check_nan: CheckNan = False,
    unchecked: Unchecked = None,
) -> None:
    """Write a model as a C header, an object file and its weights."""
    from inloco._cli.compile import export_model

    options = _load_options("cpu", None, check_numerics, check_nan, unchecked)
    export_model(model, signature, shapes or [], output, target, name, options)


@_command()
def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="An ONNX decoder's folder or file, or its name on Hugging Face."
        ),
    ],
    prompt: Annotated[str | None, typer.Argument(metavar="PROMPT", help="Without one, it chats.")] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The most in an answer.")] = 512,
    temperature: Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")] = 0,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Draw among the K likeliest.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Draw among the likeliest that have this share.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the draws repeatable.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Complete the prompt, with no chat template.")] = False,
    file: Annotated[
        str | None, typer.Option(metavar="PATH", help="One of several models, such as onnx/model_q4.onnx.")
    ] = None,
    context_length: Annotated[int | None, typer.Option(metavar="N", help="By default, the model's.")] = None,
    device: Device = "cpu",
    threads: Threads = None,
    check_numerics: CheckNumerics = False,
    check_nan: CheckNan = False,
    unchecked: Unchecked = None,
) -> None:
    """Stream a language model's answer to a prompt, or chat with it."""
    from inloco._cli.generate import generate_text
    from inloco._generation.folders import require_extra
    from inloco._generation.model import Choices, load
    from inloco._generation.sampling import Sampler

    options = _load_options(device, threads, check_numerics, check_nan, unchecked)
    # Bad settings are refused before the wait for the model.
    Sampler(temperature, top_k, top_p, seed)
    require_extra("tokenizers")
    with showing_progress():
        loaded = load(model, file=file, context_length=context_length, **options)
    choices = Choices(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    generate_text(loaded, prompt, system, raw, max_new_tokens, choices)


@_command()
def info(model: ModelPath, signature: Signature = None) -> None:
    """Print a model's inputs, outputs, operators and weights.

    It also lists what the model needs that inloco lacks.
    """
    from inloco._cli.info import describe_model

    describe_model(model, signature)


@_command()
def devices() -> None:
    """List the devices for --device, and what to install for others."""
    from inloco._cli.devices import print_devices

    print_devices()


def main() -> None:
    application(prog_name="inloco")
