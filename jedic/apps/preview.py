"""The first few results in words, for a run that saves none."""

from __future__ import annotations

from typing import Any

import numpy as np

from jedic.apps.application import Application
from jedic.apps.images import Image
from jedic.apps.results import Detections, Mask, Picture, Ranking
from jedic.apps.sources import Frame
from jedic.apps.writer import Writer
from jedic.errors import listed

_FRAMES = 10
_WIDTH = 200


class Preview(Writer):
    def __init__(self, app: Application, lines: list[str]) -> None:
        self._app, self._lines = app, lines

    def prepare(self, frame: Frame, image: Image | None, result: Any) -> tuple[Frame, Any]:
        return frame, result

    def write(self, prepared: tuple[Frame, Any]) -> None:
        frame, result = prepared
        if len(self._lines) < _FRAMES:
            place = "" if frame.number is None else f", frame {frame.number}"
            self._lines.append(f"{frame.name}{place}: {self._words(result)}")
        elif len(self._lines) == _FRAMES:
            self._lines.append("... save all results with -r FILE")

    def _words(self, result: Any) -> str:
        name_of = self._app.name_of
        if isinstance(result, (Detections, Ranking)):
            pairs = zip(result.classes.tolist(), result.scores)
            return listed(f"{name_of(index)} {score:.2f}" for index, score in pairs) or "nothing"
        if isinstance(result, Mask):
            return listed(map(name_of, np.unique(result.classes).tolist()))
        if isinstance(result, Picture):
            return f"a picture of {result.pixels.shape[1]}x{result.pixels.shape[0]}"
        if not self._app.takes_images:
            return listed(f"{name} {list(array.shape)}" for name, array in result.items())
        return str(result)[:_WIDTH]
