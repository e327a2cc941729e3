"""Frames, and the interface of the video readers that produce them."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

from jedic.apps.pixels import Image
from jedic.errors import JedicError

USUAL_FPS = 30.0  # for a video that states no rate
OPENING = 10.0  # seconds for a camera or a decoder to answer
STALL = 5.0  # seconds without a frame, after which a connection is given up


class Frame(NamedTuple):
    id: int  # COCO's image_id
    name: str  # of its file, camera or stream
    content: Any  # an image file's path, a video's image, or arrays by name
    number: int | None = None  # its place in a video or a NumPy file
    fps: float | None = None  # the rate that its video states
    source: int = 0  # the place among the inputs of the one that gave it
    time: float | None = None  # of a live frame: Unix seconds at its capture
    captured: float | None = None  # that moment by `perf_counter`, which no one can set back
    timestamp: float | None = None  # of a video's frame: seconds since the first


class DecodedFrame(NamedTuple):
    """What a decoder makes of one frame of a video."""

    image: Image | None  # None if it is too damaged to decode
    interval: float | None = None  # seconds since the frame before, where the video tells
    is_concealed: bool = False  # the decoder filled in a damaged part


def interval(before: float | None, now: float | None) -> float | None:
    """Times that are missing, or that start over as in joined recordings, tell nothing."""
    return None if before is None or now is None or now <= before else now - before


class SourceStalled(JedicError):
    def __init__(self, name: str) -> None:
        super().__init__(f"{name} has stalled.")


class VideoReader:
    fps: float | None  # the rate that it states
    has_end: bool  # it is a recording, so opening it again starts it over
    is_over = False  # its frames have ended where they should
    stated = reached = 0.0  # seconds: its length where it tells that, and how far it has been read
    vanished = 0  # frames that gave neither an image nor an error

    def frames(self) -> Iterator[DecodedFrame]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def plausible_rate(fps: float | None) -> float | None:
    return float(fps) if fps and 0 < fps <= 1000 else None
