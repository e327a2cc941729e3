"""Count the frames of videos that could not be decoded whole."""

from __future__ import annotations

import logging

from jedic.apps.io.frame import DecodedFrame, VideoReader
from jedic.wording import counted

_MOST_WARNINGS = 10  # a bad cable would fill the log

_log = logging.getLogger(__name__)


class Damage:
    def __init__(self) -> None:
        self.skipped = self.concealed = 0

    def admits(self, decoded: DecodedFrame, name: str, number: int) -> bool:
        """Say whether a frame has an image to run."""
        if decoded.image is None:
            self.skipped += 1
            self._warn("frame %d of %s is damaged. It is skipped.", number, name)
        elif decoded.is_concealed:
            self.concealed += 1
            self._warn("frame %d of %s is damaged. It is run as it was decoded.", number, name)
        return decoded.image is not None

    def add_ending(self, video: VideoReader, name: str) -> None:
        """Count what shows only once a recording has been read to its end."""
        if video.vanished:
            self.skipped += video.vanished
            _log.warning("%s of %s could not be decoded.", counted(video.vanished, "frame"), name)
        if not video.is_over:
            self.skipped += 1
            of = f" of the {video.stated:.1f} s that it states" * (video.stated > video.reached)
            _log.warning("%s is cut short, after %.1f s%s.", name, video.reached, of)

    def _warn(self, message: str, number: int, name: str) -> None:
        if (count := self.skipped + self.concealed) <= _MOST_WARNINGS:
            last = " Any more are only counted." if count == _MOST_WARNINGS else ""
            _log.warning(message + last, number, name)
