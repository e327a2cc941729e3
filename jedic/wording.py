"""Numbers and lists as they appear in messages."""

from __future__ import annotations

from itertools import groupby
from typing import Iterable, Sequence

from jedic.errors import listed


def about(estimate: float) -> str:
    """Return an estimate to the two digits that it deserves, like "1,200" or "0.052"."""
    return f"{float(f'{estimate:.2g}'):,.12g}"


def amount(count: float) -> str:
    """Return a count to three digits, like "30.1G"."""
    return _scaled(count, ("", "k", "M", "G", "T"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 3]}..."


def size(count: float) -> str:
    """Return a number of bytes to three digits, like "1.38 MB"."""
    return _scaled(count, (" B", " kB", " MB", " GB", " TB"))


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}{units[-1]}"


def number_ranges(numbers: Iterable[int]) -> list[str]:
    """Return numbers in brief, like ["0-3", "7"]."""
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    )
    return [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]


def layer_ranges(layers: Iterable[int], most: int = 12) -> str:
    """Return layer numbers in brief, like "layers 0-3, 7"."""
    numbers = set(layers)
    return f"layer{'s' if len(numbers) > 1 else ''} {listed(number_ranges(numbers), most)}"
