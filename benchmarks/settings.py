"""What every benchmark is given."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple


class Settings(NamedTuple):
    scratch: Path  # an empty folder
    data: Path  # holds coco/val2017 and darknet/trained, where they are at hand
    given_rounds: int | None = None
    only: str = ""  # part of a name: run only the networks or cases that have it

    def rounds(self, usual: int) -> int:
        return self.given_rounds or usual
