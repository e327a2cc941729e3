"""One self-contained page: a report's text, and a model's layers to explore.

Users' names reach it only as escaped text, or as JSON that the script sets as text.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
from html import escape
from itertools import chain
from pathlib import Path
from typing import Iterator, NamedTuple, Sequence

from jedic.bundle.reader import Bundle
from jedic.errors import wrong_kind
from jedic.files import StrPath, write_bytes
from jedic.overwriting import refuse_foreign
from jedic.report.bundle_summary import bundle_text, history_text
from jedic.report.inspection import Inspection, inspect_bundle
from jedic.report.model_summary import model_text
from jedic.report.page.data import Findings, page_data
from jedic.report.tables import Hint, Table, Text

_GENERATOR = '<meta name="generator" content="jedic">'
_SCRIPTS = ("common", "layout", "graph", "table", "details", "plots", "main")


class Figure(NamedTuple):
    title: str
    images: Sequence[tuple[str, str]]  # each one's caption, and its JPEG in base64


def model_page(inspection: Inspection) -> str:
    return page(inspection.model, model_text(inspection), inspection)


def bundle_page(bundle: Bundle) -> str:
    summary = chain(bundle_text(bundle), history_text(bundle))
    return page(bundle.path.resolve().name, summary, inspect_bundle(bundle))


def refuse_foreign_page(path: StrPath | None) -> None:
    refuse_foreign(path, _GENERATOR.encode(), "a page")


def write_page(path: StrPath, text: str) -> None:
    if not isinstance(path, (str, os.PathLike)):
        raise wrong_kind(path, "a path", "Give a file's name, like page.html.")
    refuse_foreign_page(path)
    write_bytes(Path(path), text.encode("utf-8", "replace"))


def page(
    title: str,
    summary: Text,
    inspection: Inspection,
    findings: Findings | None = None,
    selected: int | None = None,
    figures: Sequence[Figure] = (),
) -> str:
    """`findings` adds what was measured to layers, and the page opens with the `selected` one."""
    script = "".join(['"use strict";\n', *(_source(f"{name}.js") for name in _SCRIPTS)])
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    policy += f"script-src 'sha256-{digest}'"
    data = {**page_data(inspection, findings or {}), "selected": selected}
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{_GENERATOR}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{escape(title)}</title>
<style>{_source("page.css")}</style>
<header>
<div id="summary">{"".join(_summary(summary, is_brief=findings is None))}</div>
<div id="plots"></div>
</header>
{"".join(_figures(figures))}
{_source("explorer.html")}
<script type="application/json" id="data">{text}</script>
<script>{script}</script>
</html>
"""


def _source(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _summary(text: Text, *, is_brief: bool) -> Iterator[str]:
    """The first line is the heading. In brief, what follows the first table waits for a click."""
    heading, *blocks = (block for block in text if not isinstance(block, Hint))
    subject, colon, verdict = map(escape, str(heading).partition(": "))
    yield f"<h1>{subject}{colon}<span>{verdict}</span></h1>"
    ends = (
        place + 1 for place, block in enumerate(blocks) if is_brief and isinstance(block, Table)
    )
    end = next(ends, len(blocks))
    warnings = [x for x in blocks[end:] if isinstance(x, str) and x.startswith("Warning")]
    yield from map(_block, [*blocks[:end], *warnings])
    if rest := [block for block in blocks[end:] if block not in warnings]:
        yield f"<details><summary>More</summary>{''.join(map(_block, rest))}</details>"


def _block(block: str | Table) -> str:
    if isinstance(block, str):
        return f"<p>{escape(block)}</p>"
    classes = [' class="number"' * column.startswith(">") for column in block.columns]

    def row(tag: str, cells: Sequence[object]) -> str:
        each = (f"<{tag}{own}>{escape(str(cell))}</{tag}>" for own, cell in zip(classes, cells))
        return f"<tr>{''.join(each)}</tr>"

    head = row("th", [column.lstrip(">") for column in block.columns])
    return f"<table>{head}{''.join(row('td', cells) for cells in block.rows)}</table>"


def _figures(figures: Sequence[Figure]) -> Iterator[str]:
    if not figures:
        return
    yield '<details id="images" open><summary>Where they differ most</summary><div>'
    for title, images in figures:
        yield f"<section><h2>{escape(title)}</h2>"
        for caption, jpeg in images:
            image = f'<img alt="{escape(caption)}" src="data:image/jpeg;base64,{jpeg}">'
            yield f"<figure>{image}<figcaption>{escape(caption)}</figcaption></figure>"
        yield "</section>"
    yield "</div></details>"
