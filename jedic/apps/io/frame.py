"""One item of a run, and where it came from."""

from __future__ import annotations

from typing import Any, NamedTuple

from jedic.apps.pixels import Image

USUAL_FPS = 30.0  # for a video that states no rate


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
