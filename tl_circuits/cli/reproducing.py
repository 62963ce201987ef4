"""The `reproduce` command."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import tl_circuits as tlc
from tl_circuits.cli.common import Column, Device, Dtype, Header, Split, read_text, say


def reproduce(
    models: Annotated[
        list[str] | None, Argument(help="Models with zero, one and two layers.", show_default="the bundled ones")
    ] = None,
    text: Annotated[Path | None, Option(help="Text to measure on.", show_default="Python's standard library")] = None,
    column: Column = None,
    split: Split = None,
    header: Header = None,
    device: Device = None,
    dtype: Dtype = None,
) -> None:
    """Measure the paper's findings afresh. Exits with 1 if any fails."""
    loaded = [tlc.load(name, device=device, dtype=dtype) for name in models or ("mini-0l", "mini-1l", "mini-2l")]
    result = tlc.reproduce(loaded, corpus=read_text(text, loaded[0], column, split, header))
    say(repr(result))
    if not result:
        raise typer.Exit(1)
