"""GStreamer pipelines for OpenCV: a Jetson's decoder and cameras, and frames that are not BGR."""

from __future__ import annotations

import re
from functools import lru_cache
from pathlib import Path

import cv2

from jedic.board.jetson import find_board

DECODER = "nvv4l2decoder ! nvvidconv"
ARGUS = "nvarguscamerasrc"

_BGRX_SINK = "video/x-raw,format=BGRx ! appsink sync=false max-buffers=2"
_TO_BGR = "videoconvert ! video/x-raw,format=BGR"
_JITTER_MS = 200  # rtspsrc would hold each frame for two seconds
_CONVERSIONS: dict[str, int | str] = {
    "BGRx": "bgrx",
    "BGRA": "bgrx",
    "RGBx": cv2.COLOR_RGBA2BGR,
    "RGBA": cv2.COLOR_RGBA2BGR,
    "NV12": "nv12",
    "NV21": cv2.COLOR_YUV2BGR_NV21,
    "I420": "i420",
    "YV12": cv2.COLOR_YUV2BGR_YV12,
    "YUY2": cv2.COLOR_YUV2BGR_YUY2,
    "UYVY": cv2.COLOR_YUV2BGR_UYVY,
}
_LAST_FORMAT = re.compile(
    r"""format\s*=\s*(?:\(string\))?["']?(\w+)[^!]*(?:!\s*queue[^!]*)?(?:!\s*appsink[^!]*)?$"""
)


@lru_cache(maxsize=None)
def has_gstreamer() -> bool:
    return bool(re.search(r"GStreamer:\s*YES", cv2.getBuildInformation()))


def on_jetson() -> bool:
    return find_board() is not None


def suits_hardware(where: Path | str) -> bool:
    return (isinstance(where, Path) or where.startswith(("rtsp://", "rtsps://"))) and on_jetson()


def hardware_pipeline(where: str, *, is_file: bool) -> str:
    location = '"' + re.sub(r'(["\\])', r"\\\1", where) + '"'
    source = (
        f"filesrc location={location}"
        if is_file
        else f"rtspsrc location={location} protocols=tcp latency={_JITTER_MS}"
        " ! application/x-rtp,media=video"
    )
    return f"{source} ! parsebin ! {DECODER} ! {_BGRX_SINK}"


def csi_pipeline(sensor: int) -> str:
    return f"{ARGUS} sensor-id={sensor} ! video/x-raw(memory:NVMM) ! nvvidconv ! {_BGRX_SINK}"


def converting_to_bgr(pipeline: str) -> str:
    before, sink, after = pipeline.rpartition("appsink")
    return f"{before}{_TO_BGR} ! {sink}{after}"


def conversion(pipeline: str) -> int | str | None:
    """For a pipeline that names its format, return an `Image`'s, or else OpenCV's code to BGR."""
    named = _LAST_FORMAT.search(pipeline)
    return _CONVERSIONS.get(named[1]) if named else None


def is_finite(pipeline: str) -> bool:
    return bool(re.search(r"\bnum[-_]buffers\s*=\s*(?:\(int\))?[0-9]|^\s*filesrc\b", pipeline))
