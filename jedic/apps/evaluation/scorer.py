"""What all scorers share: each image is marked against its annotations, then the marks summed."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any, Iterable

from jedic.apps.evaluation.label_export import Export
from jedic.apps.evaluation.matching import ImageLabels, Index
from jedic.apps.evaluation.scorecard import Marks, Matches, Scorecard
from jedic.apps.io.frame import Frame
from jedic.apps.io.writer import Writer
from jedic.apps.pixels import Image
from jedic.apps.tasks.application import Application
from jedic.errors import InputError, listed

_log = logging.getLogger(__name__)


class Scorer(Writer):
    """It keeps an image's marks and not its result, which for masks would take gigabytes."""

    def __init__(self, export: Export, app: Application) -> None:
        self.path = export.path
        self._export, self._app, self._index = export, app, Index(export.root)
        self._card, self._unknown = Scorecard(), 0

    @property
    def files(self) -> list[Path]:
        """The files of labels and class names that it reads. `check` may find more."""
        sources = {self.path, *(entry.source for entry in self._index.entries)}
        return sorted(filter(Path.is_file, sources | self._export.class_lists))

    def is_label(self, file: Path) -> bool:
        """Say whether an image file is one of the labels, and so no input."""
        return False

    def check(self, files: Iterable[Path]) -> None:
        """Refuse a run, before it starts, whose labels are missing, damaged or in doubt."""
        if not (matched := self._index.match(list(files))):
            raise InputError(
                f"{self.path} has labels for none of the images.",
                f"It describes {listed((x.name for x in self._index.entries), 3) or 'no image'}.",
                "Those of another split, or of another image with the same name, do not count.",
                "Give the annotations of these images, or run the export's own images.",
            )
        self._check(matched)

    def mark(self, file: Path, result: Any) -> Marks | None:
        """Judge an image's result, or return None if the annotations do not cover that image."""
        names = 0 if self._app.classes else len(self._app.names)  # which nothing has checked yet
        if names and (highest := result.classes.max(initial=0)) >= names:
            raise InputError(
                f"the model gives class {highest}, but has only {names} names.",
                "Give --names FILE, with a name for every class that it was trained on.",
            )
        return self._mark(file, result)

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> Marks | None:
        return self.mark(frame.content, result) if isinstance(frame.content, Path) else None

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

    def _check(self, matched: dict[Path, ImageLabels]) -> None:
        raise NotImplementedError

    def _mark(self, file: Path, result: Any) -> Marks | None:
        raise NotImplementedError
