"""The driver for stages that run on the host: a stream is a thread with a queue."""

from __future__ import annotations

import threading
from queue import SimpleQueue
from typing import Callable, Dict, Sequence

import numpy as np

from jedic.errors import JedicError, first_line
from jedic.runtime.driver import Event, Slot
from jedic.runtime.manifest import Manifest
from jedic.runtime.sessions import Array

# Runs one stage on a slot's arrays, as `Session.run_into` does.
HostStage = Callable[[Dict[str, Array]], None]

_JOIN_SECONDS = 5.0  # a stalled stage cannot be interrupted, and must not hold up the exit


class HostSlot:
    def __init__(self, manifest: Manifest) -> None:
        tensors = [*manifest.inputs, *(t for stage in manifest.stages for t in stage.outputs)]
        self.arrays: dict[str, Array] = {
            t.name: np.zeros(t.static_shape, t.dtype) for t in tensors if t.static_shape is not None
        }
        self.inputs = {tensor.name: self.arrays[tensor.name] for tensor in manifest.inputs}
        self._output_names = [tensor.name for tensor in manifest.outputs]

    def outputs(self) -> dict[str, Array]:
        return {name: self.arrays[name] for name in self._output_names}


class _Record:
    """One recording of an event. A bare lock is the cheapest thing that a thread can wait on."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._pending = threading.Lock()
        self._pending.acquire()

    def finish(self, error: Exception | None) -> None:
        self.error = error
        self._pending.release()

    def wait(self, timeout: float = -1) -> bool:
        finished = self._pending.acquire(timeout=timeout)
        if finished:
            self._pending.release()
        return finished


class HostEvent:
    def __init__(self) -> None:
        self.latest: _Record | None = None

    def synchronize(self, timeout: float) -> bool:
        record = self.latest
        if record is not None and not record.wait(timeout):
            return False
        if record is not None and record.error is not None:
            raise record.error
        return True


class HostStream:
    def __init__(self, name: str, run: HostStage, unsized: Sequence[str]) -> None:
        self._name, self._run, self._unsized = name, run, unsized
        self._steps: list[_Record | HostSlot] = []
        self._queue: SimpleQueue[tuple[list[_Record | HostSlot], _Record] | None] = SimpleQueue()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name=f"jedic {name}", daemon=True)
        self._thread.start()

    def wait(self, event: Event) -> None:
        assert isinstance(event, HostEvent)
        if event.latest is not None:
            self._steps.append(event.latest)

    def launch(self, slot: Slot) -> None:
        assert isinstance(slot, HostSlot)
        self._steps.append(slot)

    def record(self, event: Event) -> None:
        assert isinstance(event, HostEvent)
        # Nobody can observe work before a record, so the thread is woken once for all of it.
        event.latest = _Record()
        self._queue.put((self._steps, event.latest))
        self._steps = []

    def stop(self) -> None:
        self._stopping = True
        self._queue.put(None)

    def join(self) -> None:
        self._thread.join(_JOIN_SECONDS)

    def _work(self) -> None:
        for steps, record in iter(self._queue.get, None):
            error = None
            for step in steps:
                if isinstance(step, _Record):
                    step.wait()
                    error = error or step.error
                elif error is None:
                    error = self._launch(step)
            record.finish(error)

    def _launch(self, slot: HostSlot) -> Exception | None:
        if self._stopping:
            return JedicError("the pipeline was closed with frames in flight.")
        for name in self._unsized:
            slot.arrays.pop(name, None)
        try:
            self._run(slot.arrays)
        except Exception as cause:
            error = JedicError(f"{self._name} failed: {first_line(cause)}")
            error.__cause__ = cause
            return error
        return None


class ThreadDriver:
    def __init__(self, manifest: Manifest, stages: Sequence[HostStage]) -> None:
        self._manifest = manifest
        self.streams: list[list[HostStream]] = []
        for index, (stage, run) in enumerate(zip(manifest.stages, stages)):
            unsized = [tensor.name for tensor in stage.outputs if tensor.static_shape is None]
            self.streams.append(
                [HostStream(f"stage {index} on {d}", run, unsized) for d in stage.stream_devices()]
            )

    def new_slot(self) -> HostSlot:
        return HostSlot(self._manifest)

    def new_event(self, stage: int) -> HostEvent:
        return HostEvent()

    def close(self) -> None:
        streams = [stream for stage in self.streams for stream in stage]
        for stream in streams:
            stream.stop()
        for stream in streams:
            stream.join()
