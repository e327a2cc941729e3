"""Keep a live source open: notice when it drops or stalls, and connect again."""

from __future__ import annotations

import logging
from contextlib import closing
from itertools import islice
from time import perf_counter, time

from jedic.apps.io.damage import Damage
from jedic.apps.io.frame import STALL, USUAL_FPS, Frame, VideoReader
from jedic.apps.io.merging import Lane
from jedic.apps.io.video import open_live
from jedic.errors import InputError, JedicError

PAUSES = (0.02, 0.5, 1.0, 2.0, 4.0)  # seconds before each retry in a row; the last repeats

_BEHIND = 200  # frames in a row that had to wait for the pipeline

_log = logging.getLogger(__name__)


class SourceLost(JedicError):
    """A live source has used up its retries."""


class Camera:
    """A camera, URL or GStreamer pipeline, over all of its connections."""

    def __init__(self, index: int, address: str, name: str, retries: int | None) -> None:
        self.index, self.name = index, name
        self.frames = self.dropped = self.reconnections = 0
        self.damage = Damage()
        self.is_up = False
        self.patience = STALL
        self._address, self._retries = address, retries
        self._timestamp = self._captured = 0.0  # of the latest frame
        self._reached = 0.0  # how far the latest connection came
        self._first = 0  # the number of this run's first frame
        self._waits = 0

    def watch(self, lane: Lane[Frame], doubted: set[Camera] | None) -> None:
        """Fill the lane until it closes. It is an error if all of `doubted` fail to open."""
        failures, self._first = 0, self.frames
        while True:
            before = self.frames
            fault = self._connect(lane)
            self.is_up = False
            if fault is None or lane.closed.is_set():
                return
            failures = 1 if self.frames > before else failures + 1
            if doubted is not None and self.frames == self._first:
                doubted.discard(self)
                if not doubted:
                    raise InputError(fault.message, *fault.hints)
            if self._retries is not None and failures > self._retries:
                tries = "1 retry" if self._retries == 1 else f"{self._retries} retries"
                raise SourceLost(f"source {self.index} is lost, after {tries}: {fault}")
            if failures == 1:
                _log.warning("%s Trying again.", fault.message)
            if lane.closed.wait(PAUSES[min(failures, len(PAUSES)) - 1]):
                return

    def _connect(self, lane: Lane[Frame]) -> JedicError | None:
        """Return what ended the connection, or None if the stream is over."""
        before = self.frames
        try:
            with closing(open_live(self._address, self.name, self.patience)) as reader:
                self._read(reader, lane)
        except JedicError as error:  # without its traceback, which holds the decoder's memory
            return JedicError(error.message, *error.hints)
        except Exception as error:  # without its text, which may hold the address
            return JedicError(f"{self.name} cannot be read ({type(error).__name__}).")
        ends_there_again = reader.has_end and self._reached == reader.reached > 0
        self._reached = reader.reached
        if (reader.is_over or ends_there_again) and self.frames > self._first:
            self.damage.add_ending(reader, self.name)
            return None
        return JedicError(
            f"{self.name} {'has dropped' if self.frames > before else 'gave no frames'}."
        )

    def _read(self, reader: VideoReader, lane: Lane[Frame]) -> None:
        # A stream with an end starts over, so what has been seen of it is passed by.
        seen = self.frames - self._first if reader.has_end else 0
        for decoded in islice(reader.frames(), seen, None):
            unix, now = time(), perf_counter()
            if not self.is_up:
                self._come_up()
            if self.frames > self._first:
                passed = 1 / (reader.fps or USUAL_FPS) if reader.has_end else now - self._captured
                self._timestamp += decoded.interval or passed
            number, self.frames, self._captured = self.frames, self.frames + 1, now
            if self.damage.admits(decoded, self.name, number):
                origin = number, reader.fps, self.index, unix, now, self._timestamp
                self._hand_over(Frame(0, self.name, decoded.image, *origin), lane, reader.has_end)
            if lane.closed.is_set():
                return

    def _come_up(self) -> None:
        self.is_up = True
        if self.frames > self._first:
            self.reconnections += 1
            _log.info("%s is back.", self.name)

    def _hand_over(self, frame: Frame, lane: Lane[Frame], can_wait: bool) -> None:
        was_full: list[bool] = []
        lane.put(frame, lambda: was_full.append(True))
        if lane.drops:
            self.dropped += len(was_full)
        elif not can_wait and self._waits < _BEHIND:
            self._waits = self._waits + 1 if was_full else 0
            if self._waits == _BEHIND:
                _log.warning(
                    "%s is faster than the pipeline, so its frames are older than their time "
                    "says. To keep up, add: --drop-oldest",
                    self.name,
                )
