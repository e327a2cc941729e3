"""Own the streams, events and memory of one pipeline, and free them in the right order."""

from __future__ import annotations

from contextlib import suppress
from time import perf_counter
from typing import Any, Callable, Sequence

import msgspec

from jedic.bundle.manifest import Manifest
from jedic.bundle.plans import Layout
from jedic.errors import JedicError, Unavailable
from jedic.mapping import kind_of
from jedic.runtime.cuda.api import LEGACY_STREAM, CudaError, open_cuda
from jedic.runtime.cuda.memory import Heap
from jedic.runtime.cuda.regions import RegionKernel, RegionTable, can_fill
from jedic.runtime.cuda.slots import CudaSlot, Need, SlotTensor
from jedic.runtime.cuda.streams import ClockOrigin, CudaFence, DeviceStream
from jedic.runtime.driver import HostStream, Stream
from jedic.runtime.programs import CudaProgram, HostProgram, Program, StreamProgram


class CudaDriver:
    """`unload` closes the programs, which must go after their work and before their memory."""

    def __init__(
        self,
        manifest: Manifest,
        stages: Sequence[Sequence[StreamProgram]],
        unload: Callable[[], None],
        timed: bool,
        device_outputs: bool,
    ) -> None:
        self._manifest, self._unload = manifest, unload
        self._timed, self._device_outputs = timed, device_outputs
        self._needs = _needs(manifest, stages, device_outputs)
        self._cuda = open_cuda()
        self._heap = Heap(self._cuda)
        self._cuda_streams: list[Any] = []
        self._events: list[Any] = []
        self._on_devices: list[DeviceStream] = []
        self._slots: list[CudaSlot] = []
        self._kernel: RegionKernel | None = None
        self._absence: Unavailable | None = None
        self.streams: list[list[Stream]] = [[] for _ in stages]
        try:
            self._cuda.sleep_while_waiting()
            self._origin = self._set_clocks() if timed else None
            for index, placed in enumerate(stages):
                for number, (device, program) in enumerate(placed):
                    self.streams[index].append(self._new_stream((index, device, number), program))
            self._load_kernel()
        except BaseException:
            self.close()
            raise

    def region_kernel(self) -> RegionKernel | None:
        if self._absence is not None:
            raise Unavailable(self._absence.message, *self._absence.hints)
        return self._kernel

    def new_slot(self, timeout: float) -> CudaSlot:
        waiting, manifest = self._new_cuda_stream(), self._manifest
        fences = [
            CudaFence(self._cuda, waiting, self._new_cuda_event, self._origin) for _ in self.streams
        ]
        slot = CudaSlot(manifest, self._device_outputs, fences)
        self._slots.append(slot)
        for need in self._needs:
            slot.tensors[need.spec.name] = tensor = SlotTensor(self._heap, need)
            tensor.allocate()
        if self._kernel is not None:
            entry, event = manifest.image_input, self._new_cuda_event()
            target, stage = slot.tensors[entry.name].device, manifest.first_reader(entry)
            slot.regions = RegionTable(self._kernel, target, event, stage)
        for stream in self._on_devices:
            stream.prepare(slot, timeout)
        return slot

    def close(self) -> None:
        for stream in self._cuda_streams:
            with suppress(CudaError):  # after a fault, nothing runs any more
                self._cuda.synchronize(stream)
        for stream in self._on_devices:
            stream.destroy_graphs()
        self._unload()
        for slot in self._slots:
            for tensor in slot.tensors.values():
                tensor.drop_host_memory()
            slot.regions = None
        if self._kernel is not None:
            self._kernel.close()
        self._heap.close()
        while self._events:
            self._cuda.destroy_event(self._events.pop())
        while self._cuda_streams:
            self._cuda.destroy_stream(self._cuda_streams.pop())

    def _new_stream(self, place: tuple[int, str, int], program: Program) -> Stream:
        stage = self._manifest.stages[place[0]]
        if isinstance(program, HostProgram):
            return HostStream(*place, stage, program)
        stream = DeviceStream(place, stage, program, self._heap, self._new_cuda_stream())
        self._on_devices.append(stream)
        return stream

    def _load_kernel(self) -> None:
        """It serves a bundle with an application, whose images only devices read."""
        if self._manifest.application_name == "tensors":
            return
        (need,) = (x for x in self._needs if x.spec.name == self._manifest.image_input.name)
        if need.layout is not None and not need.host_reads and can_fill(need.spec, need.layout):
            try:
                self._kernel = RegionKernel(self._heap, self._new_cuda_stream())
            except Unavailable as absence:  # it matters only once images come
                self._absence = absence.with_traceback(None)

    def _new_cuda_stream(self) -> Any:
        self._cuda_streams.append(stream := self._cuda.new_stream())
        return stream

    def _new_cuda_event(self) -> Any:
        self._events.append(event := self._cuda.new_event(self._timed))
        return event

    def _set_clocks(self) -> ClockOrigin:
        event = self._new_cuda_event()
        self._cuda.record(event, LEGACY_STREAM)
        self._cuda.synchronize(LEGACY_STREAM)
        return ClockOrigin(event, perf_counter())


def _needs(
    manifest: Manifest, stages: Sequence[Sequence[StreamProgram]], device_outputs: bool
) -> list[Need]:
    layouts: dict[str, Layout] = {}
    written = {tensor.name for tensor in (*manifest.inputs, *manifest.resized)}  # on the host
    read = set() if device_outputs else {tensor.name for tensor in manifest.outputs}
    for stage, placed in zip(manifest.stages, stages):
        for device, program in placed:
            if isinstance(program, CudaProgram):
                own = {**stage.plans[kind_of(device)].layouts, **program.layouts()}
                for name, layout in own.items():
                    layouts[name] = _agreed(name, layouts.get(name, layout), layout)
            else:
                written.update(tensor.name for tensor in stage.outputs)
                read.update(tensor.name for tensor in stage.inputs)
    if device_outputs:
        for spec in manifest.outputs:
            layouts.setdefault(spec.name, Layout(spec.dtype, "LINEAR", spec.nbytes))
    specs = [*manifest.inputs, *(tensor for stage in manifest.stages for tensor in stage.outputs)]
    return [Need(t, layouts.get(t.name), t.name in written, t.name in read) for t in specs]


def _agreed(name: str, first: Layout, second: Layout) -> Layout:
    if (first.dtype, first.format) != (second.dtype, second.format):
        raise JedicError(
            f"two plans disagree on the tensor {name!r}: {first} against {second}.",
            "Build them again with: jedic build --force BUNDLE",
        )
    return msgspec.structs.replace(first, nbytes=max(first.nbytes, second.nbytes))
