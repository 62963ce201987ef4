"""The commands that write a page."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tl_circuits as tlc
from tl_circuits.cli.common import Column, Device, Dtype, Encoding, Header, Split, load_model, read_text, say
from tl_circuits.core.atomic import check_output, write_file
from tl_circuits.core.errors import CircuitsError

Output = Annotated[Path, Option("--output", "-o", help="The page to write.")]
Json = Annotated[Path | None, Option(help="Also write the numbers to this file.")]

_MODEL_HELP = "A bundled model, a saved folder, or a TransformerLens name."


def report(
    model: Annotated[str, Argument(help=_MODEL_HELP)] = "code-2l",
    output: Output = Path("circuits.html"),
    text: Annotated[Path | None, Option(help="Your own text: a file, folder or glob.")] = None,
    json: Json = None,
    column: Column = None,
    split: Split = None,
    header: Header = None,
    encoding: Encoding = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Write one self-contained HTML page of a model's circuits."""
    _check_outputs(output, json)
    loaded = load_model(model, device, dtype)
    corpus = read_text(text, loaded, column, split, header, encoding) if text else None
    _check_outputs(output, json)
    _write(tlc.report(loaded, corpus), output, json)


def explain(
    model: Annotated[str, Argument(help=_MODEL_HELP)],
    prompt: Annotated[str, Argument(help="The text so far. For a model with no tokenizer, ids such as '10 3 7'.")],
    corrupt: Annotated[str | None, Option(help="A prompt of as many tokens, to explain the difference from.")] = None,
    target: Annotated[str | None, Option(help="The token to explain.", show_default="the top prediction")] = None,
    versus: Annotated[str | None, Option(help="A token to compare it with.", show_default="the average token")] = None,
    output: Output = Path("explanation.html"),
    json: Json = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Write one self-contained HTML page that explains one prediction."""
    from tl_circuits.model.tokenizer import tokenizer_of  # It is slow to import, and --help should be quick.

    _check_outputs(output, json)
    loaded = load_model(model, device, dtype)
    _check_outputs(output, json)
    if tokenizer_of(loaded) is not None:
        page = tlc.explain(loaded, prompt, corrupt=corrupt, target=target, versus=versus)
    else:
        corrupt_ids = None if corrupt is None else _ids(corrupt)
        page = tlc.explain(loaded, _ids(prompt), corrupt=corrupt_ids, target=_id(target), versus=_id(versus))
    _write(page, output, json)


def _ids(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(word.isdecimal() for word in words):
        raise CircuitsError(f"This model has no tokenizer to read {text[:40]!r} with. Give token ids, as in '10 3 7'.")
    return list(map(int, words))


def _id(text: str | None) -> int | None:
    if text is None:
        return None
    if len(ids := _ids(text)) != 1:
        raise CircuitsError(f"--target and --versus each take one token, and {text[:40]!r} holds {len(ids)}.")
    return ids[0]


def _check_outputs(output: Path, json: Path | None) -> None:
    """This is done before anything is read, and again once it is known which files are inputs."""
    if json and json.resolve() == output.resolve():
        raise CircuitsError("--output and --json must name different files.")
    for path in filter(None, (output, json)):
        check_output(path)
    if output.suffix.lower() == ".json":
        raise CircuitsError(f"--output names the page, which is HTML. For its numbers, pass --json {output}.")


def _write(page: "tlc.Report", output: Path, json: Path | None) -> None:
    write_file(output, page.html().encode())  # Unlike page.save, under any name: it may be a pipe.
    if json:
        write_file(json, page.json().encode())
    say("\n".join([*page.findings, "", *(f"Wrote {path}" for path in (output, json) if path)]))


COMMANDS = (report, explain)
