"""A command replaces only what jedic wrote, and nothing that the command reads.

Our files are known by a signature in their content, which survives copying and any file system.
"""

from __future__ import annotations

import os
import re
from itertools import count
from pathlib import Path
from typing import Iterable

from jedic.errors import InputError
from jedic.files import StrPath, cannot_write

_SEARCHED = 8192  # bytes at each end of a file, where formats keep their metadata


def refuse_overwriting(output: StrPath | None, inputs: Iterable[StrPath | None]) -> None:
    if output is None or not Path(output).is_file():
        return
    if any(path and Path(path).is_file() and Path(output).samefile(path) for path in inputs):
        raise InputError(f"writing {output} would overwrite the input.", "Name another file.")


def refuse_foreign(output: StrPath | None, signature: bytes, what: str) -> None:
    """Refuse to replace a file that holds something other than `what`, such as "a drawing"."""
    if output is not None and _has_content(Path(output)) and not bears(Path(output), signature):
        raise foreign(Path(output), what)


def foreign(path: Path, what: str) -> InputError:
    return InputError(
        f"{path} exists and is not {what} as jedic writes it, so it will not be replaced.",
        "Write somewhere else, or move it away.",
    )


def bears(path: Path, signature: bytes) -> bool:
    """Say whether a pattern is found near the start or the end of a file."""
    if not _has_content(path):
        return False
    with path.open("rb") as file:
        start = file.read(_SEARCHED)
        file.seek(max(file.seek(0, os.SEEK_END) - _SEARCHED, len(start)))
        return re.search(signature, start + file.read()) is not None


def claim_name(path: Path) -> Path:
    """Create and return the first of x.mp4, x.1.mp4, x.2.mp4 and so on that does not exist."""
    if path.exists() and not path.is_file():  # a pipe keeps nothing
        return path
    numbered = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    candidate = path
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            candidate.touch(exist_ok=False)
            return candidate
        except OSError as error:
            if not os.path.lexists(candidate):
                raise cannot_write(candidate, error) from None
        candidate = next(numbered)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0
