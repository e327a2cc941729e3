"""Choose what reads a video file or a live source: a Jetson's decoder where that works."""

from __future__ import annotations

import logging
import os
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Generator, Hashable, Iterator

import cv2

from jedic.apps.io import gstreamer, v4l2
from jedic.apps.io.addresses import camera_number, connectable, csi_number, is_pipeline
from jedic.apps.io.capture import Capture
from jedic.apps.io.frame import STALL, DecodedFrame, SourceStalled, VideoReader
from jedic.apps.io.listing import IMAGES, TENSORS, VIDEOS, suffix
from jedic.errors import InputError, JedicError
from jedic.files import utf8_path

if TYPE_CHECKING:
    from jedic.apps.io.decoding import VideoDecoder

# Whether the hardware decoder takes a stream, or a kind of file. A silent one is waited for once.
_in_hardware: dict[Hashable, bool] = {}

_log = logging.getLogger(__name__)


def is_video(path: Path) -> bool:
    """Go by a file's suffix. Where that says nothing, see whether it plays and is no image."""
    if suffix(path) in IMAGES | TENSORS | VIDEOS or not os.path.isfile(path):  # noqa: PTH113
        return suffix(path) in VIDEOS
    with utf8_path(path) as name:
        if cv2.haveImageReader(name):
            return False
    with suppress(InputError), closing(_decoder(path, str(path))) as decoder:
        # FFmpeg takes some images for a video of one frame.
        return sum(each.image is not None for each in islice(decoder.frames(), 2)) == 2
    return False


def open_live(address: str, name: str, patience: float) -> VideoReader:
    if (sensor := _csi_sensor(address)) is not None:
        return Capture(gstreamer.csi_pipeline(sensor), name, patience)
    if (number := camera_number(address)) is not None:
        return Capture(number, name, patience)
    address = connectable(address)
    if is_pipeline(address):
        return Capture(address, name, patience)
    if gstreamer.suits_hardware(address) and _in_hardware.get(address, True):
        if address not in _in_hardware:  # a camera that is off says nothing about the decoder
            _decoder(address, name, patience).close()
        pipeline = gstreamer.hardware_pipeline(address, is_file=False)
        if _in_hardware.get(address):
            return Capture(pipeline, name, patience)
        if capture := _try_hardware(address, pipeline, name, patience):
            return capture
    return _decoder(address, name, patience)


class VideoFile(VideoReader):
    """The faster ways to decode stop at damage. The next then starts over, and takes up there."""

    has_end = True

    def __init__(self, path: Path) -> None:
        self._path = path
        self._decoder = _decoder(path, str(path), in_parallel=True)
        self.fps = self._decoder.fps

    def frames(self) -> Generator[DecodedFrame, None, None]:
        given = 0
        for decoded in self._quickly():
            given += 1
            yield decoded
        if not self.is_over:
            self._reopen()
            for decoded in self._decoder.frames():
                given -= decoded.image is not None
                if given < 0 or decoded.image is None:
                    yield decoded
            self.is_over, self.vanished = self._decoder.is_over, self._decoder.vanished
            self.reached, self.stated = self._decoder.reached, self._decoder.stated

    def close(self) -> None:
        self._decoder.close()

    def _quickly(self) -> Iterator[DecodedFrame]:
        if (capture := self._open_hardware()) is None:
            yield from self._decoder.frames()
            self.is_over = self._decoder.is_over
            return
        with closing(capture), suppress(SourceStalled):
            frames = capture.frames()
            for since in self._decoder.intervals():
                if (decoded := next(frames, None)) is None:
                    return
                yield decoded._replace(interval=since)
            self.is_over = self._decoder.is_over

    def _open_hardware(self) -> Capture | None:
        kind, name = self._decoder.kind, str(self._path)
        if not (gstreamer.suits_hardware(self._path) and _in_hardware.get(kind, True)):
            return None
        first, is_turned = next(self._decoder.frames(), None), self._decoder.is_turned
        self._reopen(in_parallel=True)
        if is_turned:
            _log.info("%s is decoded on the CPU, as it has to be rotated.", name)
        if first is None or is_turned:
            return None
        with utf8_path(self._path) as location:
            return _try_hardware(kind, gstreamer.hardware_pipeline(location, is_file=True), name)

    def _reopen(self, *, in_parallel: bool = False) -> None:
        self._decoder.close()
        self._decoder = _decoder(self._path, str(self._path), in_parallel=in_parallel)


def _decoder(
    where: Path | str, name: str, patience: float = STALL, *, in_parallel: bool = False
) -> VideoDecoder:
    # PyAV is slow to import, and most runs have no video.
    from jedic.apps.io.decoding import VideoDecoder

    return VideoDecoder(where, name, patience, in_parallel=in_parallel)


def _try_hardware(
    key: Hashable, pipeline: str, name: str, patience: float = STALL
) -> Capture | None:
    """The decoder may open and then give nothing, as it does in some containers."""
    capture, reason = None, "this OpenCV lacks GStreamer, which JetPack's has"
    if gstreamer.has_gstreamer():
        reason = "the hardware decoder gave no frame"
        with suppress(JedicError):
            capture = Capture(pipeline, name, patience)
    _in_hardware.setdefault(key, capture is not None)
    if capture is None:
        _log.info("%s is decoded on the CPU, as %s.", name, reason)
    return capture


def _csi_sensor(address: str) -> int | None:
    """By its number, a Jetson's bare sensor gives green frames. Argus has numbers of its own."""
    number = camera_number(address)
    if number is None or not gstreamer.on_jetson():
        return csi_number(address)
    if number not in (sensors := v4l2.bayer_cameras()):
        return None
    if len(sensors) > 1:
        raise InputError(
            f"camera{number} is one of {len(sensors)} CSI sensors, which give no colour by number.",
            f"Name it as one of csi:0 to csi:{len(sensors) - 1}.",
        )
    return 0
