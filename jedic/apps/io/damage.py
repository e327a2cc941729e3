"""Count the frames of videos that could not be decoded whole."""

from __future__ import annotations

import logging

from jedic.apps.io.frame import Decoded

_MOST_WARNINGS = 10  # a bad cable would fill the log

_log = logging.getLogger(__name__)


class Damage:
    def __init__(self) -> None:
        self.skipped = self.concealed = 0

    def admits(self, decoded: Decoded, name: str, number: int) -> bool:
        """Say whether a frame has an image to run."""
        if decoded.image is None:
            self.skipped += 1
            self._warn("frame %d of %s is damaged. It is skipped.", number, name)
        elif decoded.is_concealed:
            self.concealed += 1
            self._warn("frame %d of %s is damaged. It is run as it was decoded.", number, name)
        return decoded.image is not None

    def _warn(self, message: str, number: int, name: str) -> None:
        if (count := self.skipped + self.concealed) <= _MOST_WARNINGS:
            last = " Any more are only counted." if count == _MOST_WARNINGS else ""
            _log.warning(message + last, number, name)
