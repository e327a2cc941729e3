"""What every benchmark is given."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Settings(NamedTuple):
    scratch: Path  # an empty folder
    data: Path  # holds coco/, modern/ and darknet/trained/, where they are at hand
    given_rounds: int | None = None
    only: str = ""  # part of a name: run only the networks or cases that have it

    def rounds(self, usual: int) -> int:
        return self.given_rounds or usual


def data_file(data: Path, name: str) -> Path:
    """Return a file of the data, whose trained/ may have been copied without darknet/ around it."""
    alone = data.joinpath(*Path(name).parts[-2:])
    return alone if alone.exists() else data / name
