"""What takes a run's results: the interface of files, drawings and scores, and a preview."""

from __future__ import annotations

from typing import Any

from jedic.apps.io.frame import Frame
from jedic.apps.pixels import Image
from jedic.apps.results import Result
from jedic.apps.tasks.application import Application
from jedic.errors import listed

_FRAMES = 10
_WIDTH = 200


class Writer:
    def prepare(self, frame: Frame, image: Image | None, result: Any) -> Any:
        """Do the slow part. Worker threads call this, in any order."""
        return result

    def write(self, prepared: Any) -> None:
        """Take what `prepare` returned. One thread calls this, in the order of the frames."""
        raise NotImplementedError

    def write_empty(self) -> None:
        """Take the place of `write` in a run that ended, without an error, before any result."""

    def close(self) -> None:
        """Finish, however the run ended."""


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
        if isinstance(result, Result):
            return result.describe(self._app.names)
        if not self._app.takes_images:
            return listed(f"{name} {list(array.shape)}" for name, array in result.items())
        return str(result)[:_WIDTH]
