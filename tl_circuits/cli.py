"""The `tl-circuits` command. Heavy imports wait until a command runs, so that --help is quick."""

import shlex
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import tl_circuits as tlc
from tl_circuits.core.atomic import check_writable, write_file
from tl_circuits.core.errors import CircuitsError
from tl_circuits.core.text import printable

_app = typer.Typer(
    help="Read the circuits out of attention-only transformers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps.", show_default="a CUDA GPU if there is one")]
_Dtype = Annotated[
    str | None, Option(help="float32, bfloat16, float16 or float64.", show_default="float32, or as saved")
]
_Column = Annotated[str | None, Option(help="A table's column of text or ids.", show_default="text, or input_ids")]
_Split = Annotated[str | None, Option(help="The split of a dataset's folder.", show_default="train")]
_Header = Annotated[bool | None, Option(help="Whether CSV or TSV starts with a header.", show_default="it does")]


def _say(message: object, *, error: bool = False) -> None:
    stream = sys.stderr if error else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(printable(str(message)).encode(encoding, "backslashreplace").decode(encoding), file=stream)


def _check_outputs(outputs: list[Path], text: Path | None) -> None:
    paths = [path.resolve() for path in outputs + ([text] if text else [])]
    if len(set(paths)) < len(paths):
        raise CircuitsError("--output, --json and --text must name different files.")
    for path in outputs:
        if path.is_dir():
            raise CircuitsError(f"{path} is a folder. Name a file.")
        if path.is_file() or not path.exists():  # A pipe or a device is written in place.
            check_writable(path.resolve().parent)


def _tell_read(corpus: Any) -> None:
    _say(f"Read {corpus!r}", error=True)


def _read(text: Path | None, model: Any, column: str | None, split: str | None, header: bool | None) -> Any:
    corpus = tlc.read_corpus(text, tokenizer=model, column=column, split=split, header=header is not False)
    _tell_read(corpus)
    return corpus


@_app.command("report")
def _report(
    model: Annotated[str, Argument(help="A bundled model, a saved folder, or a TransformerLens name.")] = "mini-2l",
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("circuits.html"),
    text: Annotated[Path | None, Option(help="Your own text: a file, folder or glob.")] = None,
    json: Annotated[Path | None, Option(help="Also write the numbers to this file.")] = None,
    column: _Column = None,
    split: _Split = None,
    header: _Header = None,
    device: _Device = None,
    dtype: _Dtype = None,
) -> None:
    """Write one self-contained HTML page of a model's circuits."""
    _check_outputs([output, *([json] if json else [])], text)
    loaded = tlc.load(model, device=device, dtype=dtype)
    report = tlc.report(loaded, _read(text, loaded, column, split, header) if text else None)
    report.save(output)
    if json:
        write_file(json, report.json().encode())
    _say("\n".join([*report.findings, "", *(f"Wrote {path}" for path in (output, json) if path)]))


@_app.command("train")
def _train(
    context: typer.Context,
    paths: Annotated[
        list[Path] | None, Argument(help="Files, folders or globs.", show_default="Python's standard library")
    ] = None,
    output: Annotated[Path, Option("--output", "-o", help="The folder for the run and the model.")] = Path("model"),
    corpus: Annotated[list[Path] | None, Option(help="The same as a path argument.")] = None,
    column: _Column = None,
    split: _Split = None,
    header: _Header = None,
    n_layers: Annotated[int | None, Option("--layers", show_default="2")] = None,
    preset: Annotated[str | None, Option(help="mini, paper or paper-large.", show_default="mini")] = None,
    n_ctx: Annotated[int | None, Option(help="Context length, in place of the preset's.")] = None,
    d_model: Annotated[int | None, Option(help="Width, in place of the preset's.")] = None,
    n_heads: Annotated[int | None, Option(help="Heads a layer, in place of the preset's.")] = None,
    d_head: Annotated[int | None, Option(help="Head size, in place of the preset's.")] = None,
    tokenizer: Annotated[
        str | None, Option(help="A name, folder or tokenizer.json.", show_default="train a BPE")
    ] = None,
    vocab_size: Annotated[
        int | None, Option(help="The size of a trained BPE, or of the ids' vocabulary.", show_default="4096")
    ] = None,
    steps: Annotated[int | None, Option(show_default="1950")] = None,
    batch_size: Annotated[int | None, Option(help="Rows a step, over all processes.", show_default="16")] = None,
    learning_rate: Annotated[float | None, Option(show_default="0.003")] = None,
    curriculum: Annotated[bool | None, Option(help="Mix in repeated random tokens.", show_default="on")] = None,
    seed: Annotated[int | None, Option(show_default="0")] = None,
    measure_every: Annotated[int | None, Option(help="Steps between measurements.", show_default="100")] = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints.", show_default="100")] = None,
    snapshots: Annotated[bool | None, Option(help="Save the model at each measurement.", show_default="off")] = None,
    bfloat16: Annotated[bool | None, Option(show_default="where the device is fast at it")] = None,
    device: _Device = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in the output folder.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the run in the output folder.")] = False,
) -> None:
    """Train an attention-only model. For several GPUs: torchrun --nproc-per-node N -m tl_circuits train."""
    from tl_circuits.training.job import NotStarted, run_job

    handled = ("paths", "corpus", "output", "device", "resume", "overwrite")
    given = {name: value for name, value in context.params.items() if value is not None and name not in handled}
    if sources := [*(paths or []), *(corpus or [])]:
        given["corpus"] = sources
    folder = shlex.quote(str(output))
    try:
        history = run_job(output.expanduser(), given, device, resume, overwrite, _tell_read)
    except KeyboardInterrupt as interrupt:
        if isinstance(interrupt, NotStarted):
            _say("Stopped before the run began. Nothing was changed.", error=True)
        else:
            _say(f"Stopped. Continue with: tl-circuits train -o {folder} --resume", error=True)
        raise typer.Exit(130) from None
    if history is not None:
        _say(f"{history!r}\n\nSaved to {output}. See its circuits with: tl-circuits report {folder}")


@_app.command("reproduce")
def _reproduce(
    models: Annotated[
        list[str] | None, Argument(help="Models with zero, one and two layers.", show_default="the bundled ones")
    ] = None,
    text: Annotated[Path | None, Option(help="Text to measure on.", show_default="Python's standard library")] = None,
    column: _Column = None,
    split: _Split = None,
    header: _Header = None,
    device: _Device = None,
    dtype: _Dtype = None,
) -> None:
    """Measure the paper's findings afresh. Exits with 1 if any fails."""
    loaded = [tlc.load(name, device=device, dtype=dtype) for name in models or ("mini-0l", "mini-1l", "mini-2l")]
    result = tlc.reproduce(loaded, corpus=_read(text, loaded[0], column, split, header))
    _say(repr(result))
    if not result:
        raise typer.Exit(1)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Note: {printable(str(message))}\n"
    try:
        _app(prog_name="tl-circuits")
    except (CircuitsError, OSError) as error:
        _say(f"Error: {error}", error=True)
        sys.exit(2)
