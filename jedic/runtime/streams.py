"""Streams and events for both drivers: each stream issues its work from a thread of its own.

A host stage does its work on that thread. A CUDA stage only queues it there, and even that can
block (cuDLA takes a lock; sizing an output waits for the data), which must not delay the others.
"""

from __future__ import annotations

import threading
from queue import SimpleQueue
from time import perf_counter
from typing import Any, List, Protocol, Union

from jedic.errors import JedicError, first_line
from jedic.runtime.driver import Event, Launch, Slot
from jedic.runtime.timeline import with_nvtx_range
from jedic.runtime.workers import Worker


class Fence(Protocol):
    """Work that has been issued to a device, and may still be running there."""

    def wait(self, timeout: float) -> bool: ...

    def times(self) -> tuple[float, float]: ...


class Lane(Protocol):
    """What a stream's thread does to run its stage."""

    def wait(self, fence: Any) -> None:
        """Order later launches after a fence."""

    def launch(self, slot: Any) -> Fence | None:
        """Run the stage, or issue it and return its fence."""


class _Record:
    """One recording of an event. A bare lock is the cheapest thing that a thread can wait on."""

    __slots__ = ("_pending", "end", "error", "fence", "issued", "start", "stream")

    def __init__(self, stream: ThreadStream) -> None:
        self.stream = stream
        self.error: BaseException | None = None
        self.fence: Fence | None = None
        self.start = self.end = 0.0
        self.issued = False
        self._pending = threading.Lock()
        self._pending.acquire()

    def mark_issued(self) -> None:
        self.issued = True
        self._pending.release()

    def wait_until_issued(self, timeout: float = -1) -> bool:
        if not self.issued and self._pending.acquire(timeout=timeout):
            self._pending.release()
        return self.issued


class ThreadEvent:
    def __init__(self) -> None:
        self.latest: _Record | None = None

    def synchronize(self, timeout: float) -> bool:
        if (record := self.latest) is None:
            return True
        deadline = perf_counter() + timeout
        if not record.wait_until_issued(timeout):
            return False
        if record.error is not None:
            raise record.error
        return record.fence is None or record.fence.wait(deadline - perf_counter())

    def launch(self) -> Launch:
        record = self.latest
        assert record is not None
        times = (record.start, record.end) if record.fence is None else record.fence.times()
        return Launch(record.stream.device, record.stream.number, *times)


_Steps = List[Union[_Record, Slot]]  # records to wait for, and slots to launch on


class ThreadStream:
    def __init__(self, stage: int, device: str, number: int, lane: Lane) -> None:
        self.device, self.number = device, number
        self._name = f"stage {stage} on {device}"
        self._wait, self._launch = lane.wait, with_nvtx_range(self._name, lane.launch)
        self._steps: _Steps = []
        self._queue: SimpleQueue[tuple[_Steps, _Record] | None] = SimpleQueue()
        self._stopping = False
        self._thread = Worker(self._name, self._work)
        self._thread.start()

    def wait(self, event: Event) -> None:
        assert isinstance(event, ThreadEvent)
        if event.latest is not None:
            self._steps.append(event.latest)

    def launch(self, slot: Slot) -> None:
        self._steps.append(slot)

    def record(self, event: Event) -> None:
        assert isinstance(event, ThreadEvent)
        # Nobody can observe work before a record, so the thread is woken once for all of it.
        event.latest = _Record(self)
        self._queue.put((self._steps, event.latest))
        self._steps = []

    def stop(self) -> None:
        """Start nothing more. What is still queued fails."""
        self._stopping = True
        self._queue.put(None)

    def join(self) -> None:
        self._thread.join()

    def _work(self) -> None:
        for steps, record in iter(self._queue.get, None):
            try:
                self._issue(steps, record)
            except BaseException as cause:
                hints = cause.hints if isinstance(cause, JedicError) else ()
                record.error = JedicError(f"{self._name} failed: {first_line(cause)}", *hints)
                record.error.__cause__ = cause
            record.mark_issued()

    def _issue(self, steps: _Steps, record: _Record) -> None:
        for step in steps:
            if isinstance(step, _Record):
                # CUDA binds a wait to the record made before it, so that one must be issued first.
                step.wait_until_issued()
                if step.error is not None:
                    record.error = step.error
                    return
                if step.fence is not None:
                    self._wait(step.fence)
            elif self._stopping:
                record.error = JedicError("the pipeline was closed with frames in flight.")
                return
            else:
                record.start = perf_counter()
                record.fence = self._launch(step)
                record.end = perf_counter()


def stop_streams(streams: list[list[ThreadStream]]) -> None:
    every = [stream for stage in streams for stream in stage]
    for stream in every:
        stream.stop()
    for stream in every:
        stream.join()
