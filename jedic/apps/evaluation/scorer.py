"""What all scorers share: each image is marked against its annotations, then the marks summed."""

from __future__ import annotations

import logging
from pathlib import Path, PurePosixPath
from typing import Any, Generic, Iterable, TypeVar

from jedic.apps.evaluation.scorecard import Marks, Matches, Scorecard
from jedic.apps.images import Image
from jedic.apps.io.frame import Frame
from jedic.apps.io.listing import VIDEOS, suffix
from jedic.apps.io.writer import Writer

T = TypeVar("T")

_log = logging.getLogger(__name__)


class Scorer(Writer):
    """It keeps an image's marks and not its result, which for masks would take gigabytes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._card, self._unknown = Scorecard(), 0

    def is_label(self, file: Path) -> bool:
        """Say whether an image file is one of the labels, and so no input."""
        return False

    def check(self, files: Iterable[Path]) -> None:
        """Refuse a run, before it starts, in which nothing could be scored."""
        raise NotImplementedError

    def mark(self, file: Path, result: Any) -> Marks | None:
        """Judge an image's result, or return None if the annotations do not cover that image."""
        raise NotImplementedError

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> Marks | None:
        return self.mark(Path(frame.name), result)

    def write(self, prepared: Marks | None) -> None:
        if prepared is None:
            self._unknown += 1
            return
        marks = {}
        for name, mark in prepared.items():
            marks[name] = mark
            if isinstance(mark, Matches):
                marks.update({f"{name}50": mark.at(0.5), f"{name}75": mark.at(0.75)})
        self._card.add(marks)

    def scores(self) -> dict[str, float]:
        """Return the measures of what was written, the main one first, and forget it."""
        card, unknown, self._card, self._unknown = self._card, self._unknown, Scorecard(), 0
        if unknown:
            _log.warning("%d images are not in %s, and were not scored.", unknown, self.path)
        if not (scores := card.scores()):
            _log.warning("%s labels nothing in the images that were run.", self.path)
        return scores


class ByName(Generic[T]):
    """Find an image's entry by its name; between those of one name, by the folders they share."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._by_stem: dict[str, list[tuple[tuple[str, ...], T]]] = {}
        for written, entry in entries:
            name = PurePosixPath(written.strip().replace("\\", "/").lower())
            self._by_stem.setdefault(_key(name.stem), []).append((name.parts[::-1], entry))

    def find(self, file: Path) -> T | None:
        parts = tuple(part.lower() for part in file.parts[::-1])
        named = [] if suffix(file) in VIDEOS else self._by_stem.get(_key(file.stem.lower()), [])
        shared = [sum(a == b for a, b in zip(parts, own)) for own, _ in named]
        return named[shared.index(max(shared))][1] if named else None


def _key(stem: str) -> str:
    """Drop what does not tell names apart: leading zeros of a number, and spaces."""
    return stem.lstrip("0") if stem.isdigit() else "".join(stem.split())
