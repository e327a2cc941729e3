"""What a report in text is made of. Whoever shows it lays the tables out."""

from typing import Iterable, Iterator, NamedTuple, Sequence, Union


class Table(NamedTuple):
    columns: Sequence[str]  # a heading that starts with ">" aligns its column to the right
    rows: Iterable[Sequence[object]]


class Hint(str):
    """A line about the command's own flags, which only a terminal shows."""


Text = Iterator[Union[str, Table]]


def first_few(lines: Sequence[str], most: int, *, every: bool) -> Iterator[str]:
    """Yield the lines, or as many as leave room on a screen for the rest of a report."""
    shown = len(lines) if every or len(lines) <= most else most - 1
    yield from lines[:shown]
    if shown < len(lines):
        yield f"  and {len(lines) - shown} more like that, which jedic inspect --all lists."
