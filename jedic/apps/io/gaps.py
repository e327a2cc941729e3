"""Notice the stretches of a video that FFmpeg cannot parse, and passes by without an error."""

from __future__ import annotations

from typing import Any

TRANSPORT = ("mpegts", "mpeg")  # containers that may be joined end to end

_RESUMING = ("matroska", "flv")
_HEADERS = 128  # bytes between two packets of those, at most
_DELAY = 4  # packets, at most, from the missing bytes to the missing time


class Gaps:
    """Both bytes and time must be missing. A variable rate lacks only time, and a joint bytes."""

    def __init__(self, container: str, fps: float) -> None:
        self._container, self._fps = container, fps
        self._end: int | None = None  # of the latest packet, in the file
        self._dts: int | None = None  # of the video's latest packet
        self._suspects = 0  # packets to come

    def note(self, packet: Any) -> None:
        """Take each packet of every stream."""
        if self._container in TRANSPORT and packet.is_corrupt:
            self._suspects = _DELAY
        elif self._container in _RESUMING and packet.pos is not None:
            if self._end is not None and packet.pos - self._end > _HEADERS:
                self._suspects = _DELAY
            self._end = packet.pos + packet.size

    def precedes(self, packet: Any) -> bool:
        """Take each packet of the video, and say whether there is a gap before it."""
        before, self._dts = self._dts, packet.dts
        ticks = 0 if before is None or packet.dts is None else packet.dts - before
        is_gap = self._suspects > 0 and ticks * packet.time_base * self._fps > 2.5
        self._suspects = 0 if is_gap else self._suspects - 1
        return bool(is_gap)
