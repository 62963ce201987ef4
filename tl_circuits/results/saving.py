"""`result.save(path)`: a file of the kind that the path's suffix names."""

import html
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from tl_circuits.core.atomic import check_output, write_file
from tl_circuits.core.errors import CircuitsError
from tl_circuits.plots.images import image_bytes
from tl_circuits.results.base import Result
from tl_circuits.results.display import table_html
from tl_circuits.results.records import record, result_csv

_MOST_ROWS = 500
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{title}</title>
<style>
body {{ max-width: 960px; margin: 24px auto; padding: 0 16px; font: 15px/1.5 system-ui, sans-serif; }}
h1 {{ font-size: 1.3em; }}
p {{ margin: 2px 0; color: #5b6472; font-size: 0.85em; }}
table {{ display: block; margin: 16px 0; overflow-x: auto; border-collapse: collapse; font-size: 0.85em; }}
th, td {{ padding: 4px 9px; border-bottom: 1px solid #e1e5ea; text-align: left; white-space: pre; }}
</style>
<h1>{title}</h1>
{picture}
{remarks}
{table}
</html>
"""


def _json(result: Result) -> bytes:
    return json.dumps(record(result), allow_nan=False).encode()


def _page(result: Result) -> bytes:
    shown, count = result._first_shown(_MOST_ROWS)
    remarks = result._remarks()
    if count > _MOST_ROWS:
        remarks.append(f"The table has the first {_MOST_ROWS} of {count:,} rows. Save as .csv for them all.")
    page = _PAGE.format(
        title=html.escape(result.title),
        picture=result._picture_html(),
        remarks="\n".join(f"<p>{html.escape(remark)}</p>" for remark in remarks),
        table=table_html(shown) if count else "",
    )
    return page.encode()


def _image(format: str, result: Result) -> bytes:
    return image_bytes(result.plot(), format, result._remarks())


_WRITERS: dict[str, Callable[[Result], bytes]] = {
    ".csv": result_csv,
    ".json": _json,
    ".html": _page,
    ".png": partial(_image, "png"),
    ".svg": partial(_image, "svg"),
    ".pdf": partial(_image, "pdf"),
}


def save_by_suffix(path: str | os.PathLike[str], writers: Mapping[str, Callable[[], bytes]]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise CircuitsError(f"save takes the path of a file; got {type(path).__name__}.")
    path = Path(path).expanduser()
    check_output(path)
    if path.suffix.lower() not in writers:
        raise CircuitsError(f"Can't tell what kind of file {path.name!r} is. End it in {', '.join(writers)}.")
    write_file(path, writers[path.suffix.lower()]())
    return path


def save_result(result: Result, path: str | os.PathLike[str]) -> Path:
    return save_by_suffix(path, {suffix: partial(writer, result) for suffix, writer in _WRITERS.items()})
