"""An open video: what FFmpeg's decoder and OpenCV's capture have in common."""

from __future__ import annotations

from typing import Iterator

from jedic.apps.io.frame import DecodedFrame
from jedic.errors import JedicError

OPENING = 10.0  # seconds for a camera or a decoder to answer
STALL = 5.0  # seconds without a frame, after which a connection is given up


class SourceStalled(JedicError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has stalled.")


class VideoReader:
    fps: float | None  # the rate that it states
    has_end: bool  # it is a recording, so opening it again starts it over
    is_over = False  # its frames have ended where they should
    stated = reached = 0.0  # seconds: its length where it tells that, and how far it has been read
    vanished = 0  # frames that gave neither a picture nor an error

    def frames(self) -> Iterator[DecodedFrame]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def plausible_rate(fps: float | None) -> float | None:
    return float(fps) if fps and 0 < fps <= 1000 else None
