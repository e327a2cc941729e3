"""Decode a video file, or one connection to a stream, on the CPU with FFmpeg."""

from __future__ import annotations

import heapq
import math
from itertools import chain, islice
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, Callable, Iterator

import av
import numpy as np

from jedic.apps.io.frame import (
    OPENING,
    STALL,
    USUAL_FPS,
    DecodedFrame,
    SourceStalled,
    VideoReader,
    interval,
    plausible_rate,
)
from jedic.apps.io.yuv import image_of, turned
from jedic.arrays import Array
from jedic.errors import InputError

_STREAM_OPTIONS = {
    "rtsp_flags": "prefer_tcp",
    "allowed_media_types": "video",
    "fpsprobesize": "0",  # or twenty frames grow old while FFmpeg counts them
}
_KEY_FRAME_WAIT = 30.0  # seconds; a stream that is joined shows nothing until its next one
_MOST_FAULTS = 100  # in a row, after which the rest of a file is given up
_REORDERED = 16  # frames, at most, between the order of decoding and that of showing
_JUMP = 600.0  # seconds; a transport stream that skips more has had its clock set
_UNTIMED = ("mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc")  # FFmpeg makes their times up
_STATING_LENGTH = ("avi", "mov", "matroska")  # it estimates that of the others
_FRAME_A_PACKET = ("h264", "hevc", "vp9", "mjpeg")  # codecs, unless they are interlaced
_TRANSPORT = ("mpegts", "mpeg")  # containers that may be joined end to end

_RESUMING = ("matroska", "flv")
_HEADERS = 128  # bytes between two packets of those, at most
_DELAY = 4  # packets, at most, from the missing bytes to the missing time


class _Lingering:
    """Holds a Python that is shutting down for a moment, so that FFmpeg's threads end first.

    One that waits for a camera calls Python ten times a second to check its timeout. That ends the
    thread while Python shuts down, but crashes the process once Python is gone.
    """

    is_needed = False

    def __del__(self, sleep: Callable[[float], None] = sleep) -> None:
        if self.is_needed:
            sleep(0.25)


_at_exit = _Lingering()


class VideoDecoder(VideoReader):
    """`in_parallel` is faster, but ends at the first damage, where threads would lose frames."""

    def __init__(
        self, where: Path | str, name: str, patience: float = STALL, *, in_parallel: bool = False
    ) -> None:
        self._is_file = isinstance(where, Path) or where.startswith("file:")
        self._name, self._in_parallel = name, in_parallel
        self._patience = math.inf if self._is_file else patience
        self._container = container = _open(where, name, None if self._is_file else patience)
        self._stream = stream = container.streams.video[0]
        self._format = container.format.name.split(",")[0]
        stream.codec_context.thread_type = "AUTO"
        stream.codec_context.thread_count = 0 if in_parallel else 1
        self.kind = stream.codec_context.name, stream.profile, stream.pix_fmt, stream.height
        self.is_turned = False
        self._is_timed = self._is_file or self._format not in _UNTIMED
        self.fps = plausible_rate(stream.guessed_rate) if self._is_timed else None
        self._has_size = (container.size or 0) > 0 and self._format not in ("mpjpeg", "jpeg_pipe")
        # A live MP4 stream states the length of its first fragment.
        is_whole = self._format != "mov" or stream.frames or self._has_size
        self.has_end = self._is_file or bool(container.duration and is_whole)
        self.stated = self._stated_seconds()
        self._longest = 1 / (self.fps or USUAL_FPS)  # of the intervals between packets
        self._dts = -math.inf  # of the latest packet
        self._deadline = perf_counter() + max(self._patience, _KEY_FRAME_WAIT)  # for a frame
        self._has_failed = False

    def frames(self) -> Iterator[DecodedFrame]:
        before, turn, are_in_order = None, None, True
        for stamp, frame in self._decoded():
            if frame is not None and stamp and before and self._format not in _TRANSPORT:
                are_in_order &= stamp >= before  # or they are the times of decoding
            since, before = self._interval(before, stamp) if are_in_order else None, stamp
            if frame is None:
                yield DecodedFrame(None, since)
            else:
                turn = self._turn(frame) if turn is None else turn
                image = turned(frame, turn) if self.is_turned else image_of(frame)
                yield DecodedFrame(image, since, frame.is_corrupt)

    def intervals(self) -> Iterator[float | None]:
        """Yield each frame's interval without decoding it, for a decoder that tells no times."""
        stamps = (
            self._stamp(packet)
            for packet in self._packets()
            if packet is not None and not packet.is_discard
        )
        waiting = sorted(stamp or 0 for stamp in islice(stamps, _REORDERED))
        shown = (heapq.heappushpop(waiting, stamp or 0) for stamp in stamps)
        before = None
        for stamp in chain(shown, (heapq.heappop(waiting) for _ in range(len(waiting)))):
            yield self._interval(before, stamp)
            before = stamp

    def close(self) -> None:
        self._container.close()

    def _decoded(self) -> Iterator[tuple[float | None, av.VideoFrame | None]]:
        """Yield the frames with their times, in the order of showing. None is a damaged one."""
        damaged: list[float | None] = []
        has_begun = self.has_end  # until a joined stream's first key frame, errors are usual
        owed, is_interlaced = 0, False  # frames, for the packets that were taken
        for packet in chain(self._packets(), [av.Packet()]):  # an empty one drains the decoder
            if self._has_failed and not self._is_file:
                break  # what the decoder holds may have gaps, which the next connection fills
            frames = None if packet is None else self._decode(packet)
            if self._in_parallel and (frames is None or any(x.is_corrupt for x in frames)):
                self.is_over = False
                return
            if frames is None and has_begun:
                damaged.append(None if packet is None else self._stamp(packet))
            if packet is not None and frames is not None:
                owed += bool(packet.size and not packet.is_discard) - len(frames)
            for frame in frames or ():
                is_interlaced |= frame.interlaced_frame
                has_begun |= not frame.is_corrupt
                stamp = self._stamp(frame)
                damaged.sort(key=lambda each: each or 0)
                while damaged and (damaged[0] or 0) <= (math.inf if stamp is None else stamp):
                    yield damaged.pop(0), None
                if has_begun:
                    yield stamp, frame
                    self._deadline = perf_counter() + self._patience
        yield from ((stamp, None) for stamp in damaged)
        if self._in_parallel:
            self.is_over &= owed <= 0
        elif self._stream.codec_context.name in _FRAME_A_PACKET and not is_interlaced:
            self.vanished = max(owed, 0)

    def _decode(self, packet: av.Packet[Any]) -> list[av.VideoFrame] | None:
        """Where recordings are joined, it is drained first, or a new size would cost a frame."""
        codec, frames = self._stream.codec_context, []
        is_joint = packet.is_keyframe and packet.dts is not None and packet.dts < self._dts
        self._dts = -math.inf if packet.dts is None else packet.dts
        try:
            if is_joint and self._format in _TRANSPORT:
                frames = codec.decode(None)
                codec.flush_buffers()
            return [*frames, *codec.decode(packet)]
        except av.FFmpegError:
            return None

    def _packets(self) -> Iterator[av.Packet[Any] | None]:
        """Yield the video's packets, and None for a stretch of a file that cannot be read."""
        faults, count, latest, is_cut = 0, 0, None, False
        gaps = _Gaps(self._format, self.fps or USUAL_FPS)
        while faults < (_MOST_FAULTS if self._is_file else 1):
            try:
                for packet in self._demux():
                    if (stamp := self._stamp(packet)) is not None:
                        length = (packet.duration or 0) * packet.time_base
                        self.reached = max(self.reached, stamp + length)  # sound's count too
                    is_cut = packet.is_corrupt and self._format not in _TRANSPORT
                    if is_cut and not self._is_file:
                        raise EOFError  # the connection ended within it
                    gaps.note(packet)
                    if packet.stream.index == self._stream.index:
                        yield from [None, packet] if gaps.precedes(packet) or faults else [packet]
                        self._longest = max(self._longest, interval(latest, stamp) or 0)
                        faults, count, latest = 0, count + 1, max(latest or 0, stamp or 0)
                is_cut |= count < self._stated_packets()
                is_short = is_cut or self.stated - self.reached > 1.5 * self._longest
                self.is_over = (self.has_end or self._has_size) and not is_short
                return
            except (av.FFmpegError, EOFError):
                faults += 1
        self._has_failed = True

    def _demux(self) -> Iterator[av.Packet[Any]]:
        """FFmpeg reports a timeout as an end or as any error, and has none while sound comes."""
        try:
            for packet in self._container.demux():
                self._refuse_stall()
                if packet.size:
                    yield packet
        except av.FFmpegError:
            self._refuse_stall()
            raise

    def _refuse_stall(self) -> None:
        if perf_counter() > self._deadline:
            raise SourceStalled(self._name) from None

    def _stamp(self, item: Any) -> float | None:
        """Return a packet's or a frame's time. AVI and ASF store only that of decoding."""
        ticks = item.dts if self._format in ("avi", "asf") else item.pts
        if ticks is None or not self._is_timed:
            return None
        return float(ticks * (item.time_base or self._stream.time_base))

    def _interval(self, before: float | None, now: float | None) -> float | None:
        since = interval(before, now)
        return None if self._format in _TRANSPORT and (since or 0) > _JUMP else since

    def _stated_seconds(self) -> float:
        stream = self._stream
        if self._format not in _STATING_LENGTH:
            return 0.0
        if self._format == "avi" and stream.duration == stream.frames:
            return 0.0  # FFmpeg shortens the duration of a file that is smaller than it states
        if ticks := {"avi": stream.frames, "mov": stream.duration}.get(self._format):
            return float(ticks * stream.time_base)
        return float(self._container.duration or 0) / av.time_base

    def _stated_packets(self) -> int:
        """An MP4 file counts them exactly, but those that it has been trimmed by too."""
        stream = self._stream
        shown = round(self.stated * (stream.average_rate or 0))
        return shown if self._format == "mov" and shown == stream.frames else 0

    def _turn(self, first: av.VideoFrame) -> Array:
        """A phone stores its frames as the sensor gave them, with a matrix that turns them."""
        matrix = first.side_data.get("DISPLAYMATRIX")
        turn = (
            np.eye(2) if matrix is None else np.frombuffer(matrix, np.int32).reshape(3, 3)[:2, :2]
        )
        self.is_turned = bool(turn[0, 0] <= 0 or turn[1, 1] <= 0)
        return turn


def _open(where: Path | str, name: str, patience: float | None) -> Any:
    deadline = perf_counter() + OPENING
    _at_exit.is_needed |= patience is not None
    try:
        container = av.open(
            f"file:{where}" if isinstance(where, Path) else where,  # a name may hold a colon
            options={} if patience is None else _STREAM_OPTIONS,
            timeout=None if patience is None else (OPENING, patience),
            metadata_errors="ignore",
        )
    except av.FFmpegError as error:  # whose text has the address, password and all
        if patience is None:
            raise InputError(
                f"cannot open the video {name}.", "Check that another program can play it."
            ) from None
        reason = "it does not answer" if perf_counter() > deadline else error.strerror
        raise InputError(
            f"cannot open the video {name}: {reason}.",
            "Check that the camera is on, and its address, path and password.",
        ) from None
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise InputError(f"{name} holds no video that FFmpeg decodes.", "Convert it to H.264.")
    return container


class _Gaps:
    """Detects the parts of a video that FFmpeg skips without an error.

    Both bytes and time must be missing: a variable frame rate skips only time, and the seam of
    two joined files only bytes.
    """

    def __init__(self, container: str, fps: float) -> None:
        self._container, self._fps = container, fps
        self._end: int | None = None  # of the latest packet, in the file
        self._dts: int | None = None  # of the video's latest packet
        self._suspects = 0  # packets to come

    def note(self, packet: Any) -> None:
        """Take each packet of every stream."""
        if self._container in _TRANSPORT and packet.is_corrupt:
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
