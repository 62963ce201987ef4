"""The commands that write a page."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tl_circuits as tlc
from tl_circuits.cli.common import Column, Device, Dtype, Header, Split, check_outputs, read_text, say
from tl_circuits.core.atomic import write_file


def report(
    model: Annotated[str, Argument(help="A bundled model, a saved folder, or a TransformerLens name.")] = "mini-2l",
    output: Annotated[Path, Option("--output", "-o", help="The page to write.")] = Path("circuits.html"),
    text: Annotated[Path | None, Option(help="Your own text: a file, folder or glob.")] = None,
    json: Annotated[Path | None, Option(help="Also write the numbers to this file.")] = None,
    column: Column = None,
    split: Split = None,
    header: Header = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Write one self-contained HTML page of a model's circuits."""
    check_outputs([output, *([json] if json else [])], text)
    loaded = tlc.load(model, device=device, dtype=dtype)
    page = tlc.report(loaded, read_text(text, loaded, column, split, header) if text else None)
    page.save(output)
    if json:
        write_file(json, page.json().encode())
    say("\n".join([*page.findings, "", *(f"Wrote {path}" for path in (output, json) if path)]))


COMMANDS = (report,)
