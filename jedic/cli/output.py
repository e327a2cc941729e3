"""Everything that the command prints passes through here.

Names from a model or a file stay text: no markup is read, and control characters are escaped.
"""

from __future__ import annotations

import json
import logging
import math
import os
import re
import sys
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Callable, Iterable, Iterator, Sequence, TextIO

if TYPE_CHECKING:
    from rich.console import Console

    from jedic.report.tables import Text

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_CREDENTIALS = re.compile(r"(?<=[a-zA-Z]:/)[^/\s:]+:\S*@")  # as a path, a URL has one slash left
_PIPED_WIDTH = 10_000  # a pipe gets whole lines


def say(text: str = "") -> None:
    _write(sys.stdout, text)


def error(text: str) -> None:
    """A URL that was given in the place of a file loses its user and password."""
    _write(sys.stderr, f"error: {_CREDENTIALS.sub('***@', text)}")


def print_json(value: object) -> None:
    sys.stdout.write(json.dumps(value, indent=1) + "\n")


def show(report: Text) -> None:
    for block in report:
        if isinstance(block, str):
            say(block)
        else:
            table(*block)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. A heading that starts with ">" aligns its column to the right."""
    from rich import box
    from rich.table import Table

    grid = Table(box=box.SIMPLE_HEAD if sys.stdout.isatty() else None, pad_edge=False)
    for heading in columns:
        right = heading.startswith(">")
        grid.add_column(heading.lstrip(">"), justify="right" if right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(_plain(str(cell)) for cell in row))
    console = _console(sys.stdout)
    with console.capture() as captured:
        console.print(grid)
    lines = captured.get().splitlines()
    _write_encodable(sys.stdout, "".join(line.rstrip() + "\n" for line in lines))


@contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """Yield `report(task, done, total)`, which draws a bar for each task on a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    quiet = not sys.stderr.isatty()
    tasks: dict[str, TaskID] = {}
    with Progress(*columns, console=_console(sys.stderr), transient=True, disable=quiet) as bars:

        def report(task: str, done: int, total: int | None) -> None:
            if task not in tasks:
                tasks[task] = bars.add_task(_plain(task), total=total)
            bars.update(tasks[task], completed=done, total=total, visible=done != total)

        yield report


@contextmanager
def steps(*, lines: bool = True) -> Iterator[Callable[[str, int, int | None], None]]:
    """Like `progress`, with one bar and the time left. Off a terminal, steps become `lines`."""
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        BarColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    is_terminal, shown = sys.stderr.isatty(), [""]
    # Steps differ in pace, so the time left goes by the whole run so far.
    settings = {"transient": True, "disable": not is_terminal, "speed_estimate_period": math.inf}
    with Progress(*columns, console=_console(sys.stderr), **settings) as bars:  # type: ignore[arg-type]
        bar = bars.add_task("", total=None)

        def report(task: str, done: int, total: int | None) -> None:
            if done < bars.tasks[bar].completed:  # TensorRT counts each plan by itself
                bars.reset(bar)
            bars.update(bar, description=_plain(task), completed=done, total=total)
            if lines and not is_terminal and task != shown[-1]:
                _write(sys.stderr, f"{task}...")
                shown.append(task)

        yield report


@contextmanager
def reserving_stdout() -> Iterator[int]:
    """Yield the one descriptor that still leads to stdout. All else printed goes to stderr.

    That includes what libraries print, as a Jetson's camera and decoder do.
    """
    import ctypes  # seldom needed, and every start of jedic imports this module

    sys.stdout.flush()
    reserved = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield reserved
    finally:
        ctypes.CDLL(None).fflush(None)  # or C's buffer would empty into stdout at exit
        os.dup2(reserved, 1)
        os.close(reserved)


@contextmanager
def showing_log() -> Iterator[None]:
    """Print the package's log on stderr: INFO as notes, and warnings and errors as such."""
    logger, handler = logging.getLogger("jedic"), _Handler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


class _Handler(logging.Handler):
    """Says each thing once. What befalls a source, such as a lost camera, is news each time."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("jedic.apps.io"):
            if record.getMessage() in self._said:
                return
            self._said.add(record.getMessage())
        kind = record.levelname.lower() if record.levelno >= logging.WARNING else "note"
        _write(sys.stderr, f"{kind}: {record.getMessage()}")


def _console(file: TextIO) -> Console:
    from rich.console import Console

    width = None if file.isatty() else _PIPED_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


def _plain(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _write(file: TextIO, text: str) -> None:
    _write_encodable(file, _plain(text) + "\n")


def _write_encodable(file: TextIO, text: str) -> None:
    encoding = getattr(file, "encoding", None) or "utf-8"
    file.write(text.encode(encoding, "backslashreplace").decode(encoding))
    file.flush()
