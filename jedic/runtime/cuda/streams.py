"""A stage on a CUDA stream, which is a queue already and needs no thread."""

from __future__ import annotations

import logging
from typing import Any, Callable, Mapping, NamedTuple

from jedic.bundle.manifest import Stage
from jedic.errors import JedicError, first_line
from jedic.runtime.cuda.api import Cuda, CudaError
from jedic.runtime.cuda.memory import DeviceArray, Heap
from jedic.runtime.cuda.slots import CudaSlot
from jedic.runtime.driver import Fence, Stream, await_stage
from jedic.runtime.programs import CudaProgram, Enqueue

_log = logging.getLogger(__name__)


class ClockOrigin(NamedTuple):
    """One moment on both clocks."""

    event: Any
    time: float


class CudaFence:
    """The events around one stage's work in one slot. Only a timed pipeline has a start."""

    def __init__(
        self, cuda: Cuda, waiting: Any, new_event: Callable[[], Any], origin: ClockOrigin | None
    ) -> None:
        self._cuda, self._waiting, self._origin = cuda, waiting, origin
        self.start = None if origin is None else new_event()
        self.end = new_event()

    def has_passed(self) -> bool:
        try:
            return self._cuda.has_passed(self.end)
        except CudaError as error:
            raise _device_fault(error) from None

    def wait(self) -> None:
        """Wait on the slot's own stream: before 12.9.1, cudaEventSynchronize keeps the GIL."""
        try:
            self._cuda.make_wait(self._waiting, self.end)
            self._cuda.synchronize(self._waiting)
        except CudaError as error:
            raise _device_fault(error) from None

    def times(self) -> tuple[float, float]:
        assert self._origin is not None
        end = self._origin.time + self._cuda.seconds_between(self._origin.event, self.end)
        # A long interval is coarse in CUDA's float32, so the short one is measured by itself.
        return end - self._cuda.seconds_between(self.start, self.end), end


def _device_fault(error: CudaError) -> JedicError:
    """It may come from any work in flight, so no stage is named."""
    return JedicError(
        f"the device failed while it ran a frame: {error.message}",
        "CUDA cannot recover in this process. To find the stage, run: jedic verify BUNDLE",
    )


class DeviceStream(Stream):
    """Where it can, it replays the region kernel, the engine and the downloads as one graph."""

    def __init__(
        self,
        place: tuple[int, str, int],
        stage: Stage,
        program: CudaProgram,
        heap: Heap,
        stream: Any,
    ) -> None:
        super().__init__(*place)
        self._heap, self._cuda, self._stream, self._program = heap, heap.cuda, stream, program
        self._inputs = [tensor.name for tensor in stage.inputs]
        self._outputs = [tensor.name for tensor in stage.outputs]
        self._enqueue = program.new_context(int(stream))
        self._own: dict[str, DeviceArray] = {}  # for the tensors whose address must not change
        sized = all(t.static_shape is not None for t in (*stage.inputs, *stage.outputs))
        capturable = program.capturable and not program.fixed_addresses
        self._captures = stage.cuda_graph and capturable and sized
        self._graphs: dict[CudaSlot, Any] = {}  # a graph holds its addresses: one for each slot

    def prepare(self, slot: CudaSlot, timeout: float) -> None:
        """Do ahead of the first frame whatever allocates or captures."""
        arrays = self._arrays(slot)
        for name, array in arrays.items():
            if self._program.needs_fixed_address(name) and name not in self._own:
                self._own[name] = DeviceArray(self._heap, array.shape, array.dtype)
                self._own[name].reserve(array.capacity)
        if not self._captures:
            return
        enqueue = self._enqueue
        if self._graphs and self._program.context_for_each_graph:
            enqueue = self._program.new_context(int(self._stream))
        enqueue(arrays)  # TensorRT puts off set-up until a run, and that cannot be captured
        fence: CudaFence = slot.fences[self.stage]
        self._cuda.record(fence.end, self._stream)
        await_stage(fence, self.stage, timeout)
        try:
            self._graphs[slot] = self._cuda.capture(self._stream, lambda: self._work(slot, enqueue))
        except JedicError as error:
            self._captures = False
            self.destroy_graphs()  # the first one's context now serves every slot
            _log.info("stage %d runs without a CUDA graph: %s", self.stage, first_line(error))

    def _issue(self, slot: CudaSlot, after: Fence | None) -> CudaFence:
        fence: CudaFence = slot.fences[self.stage]
        self._cuda.attach_thread()
        if isinstance(after, CudaFence):
            self._follow(after)
        if slot.regions is not None and slot.regions.stage == self.stage:
            slot.await_regions(self._stream)
        if fence.start is not None:
            self._cuda.record(fence.start, self._stream)
        for name in self._inputs:
            slot.tensors[name].send_to_device(self._stream)
        if slot in self._graphs:
            self._cuda.launch_graph(self._graphs[slot], self._stream)
        else:
            self._work(slot, self._enqueue_with_copies)
        for name in self._outputs:
            slot.tensors[name].device_wrote()
        self._cuda.record(fence.end, self._stream)
        return fence

    def _follow(self, fence: CudaFence) -> None:
        self._cuda.make_wait(self._stream, fence.end)

    def _work(self, slot: CudaSlot, enqueue: Enqueue) -> None:
        if slot.regions is not None and slot.regions.stage == self.stage:
            slot.regions.enqueue(self._stream)
        enqueue(self._arrays(slot))
        for name in self._outputs:
            slot.tensors[name].download(self._stream)

    def destroy_graphs(self) -> None:
        while self._graphs:
            self._cuda.destroy_graph(self._graphs.popitem()[1])

    def _arrays(self, slot: CudaSlot) -> dict[str, DeviceArray]:
        return {name: slot.tensors[name].device for name in (*self._inputs, *self._outputs)}

    def _enqueue_with_copies(self, arrays: Mapping[str, DeviceArray]) -> None:
        for name in filter(self._own.__contains__, self._inputs):
            self._copy(self._own[name], arrays[name])
        self._enqueue({**arrays, **self._own})
        for name in filter(self._own.__contains__, self._outputs):
            self._copy(arrays[name], self._own[name])

    def _copy(self, to: DeviceArray, source: DeviceArray) -> None:
        to.shape = source.shape
        self._cuda.copy(to.reserve(source.capacity), source.address, source.capacity, self._stream)
