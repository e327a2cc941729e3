"""One batch's tensors, each in the memory that its writer and its readers need.

between GPU and DLA stages   device memory only
to or from the host          pinned memory: mapped on a Jetson, else copied to and fro
"""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.manifest import Manifest, Stage, TensorSpec
from jedic.bundle.plans import VECTOR_WIDTHS, Layout, padded_shape
from jedic.errors import InputError
from jedic.runtime.cuda.api import LEGACY_STREAM
from jedic.runtime.cuda.memory import DeviceArray, Heap, pinned_array, stream_of
from jedic.runtime.cuda.regions import RegionTable
from jedic.runtime.programs import HostProgram


class Need(NamedTuple):
    """What the stages and the caller need of one tensor."""

    spec: TensorSpec
    layout: Layout | None  # None if no device touches it
    host_writes: bool
    host_reads: bool


class SlotTensor:
    """A tensor in one slot. The stages of a batch are issued in order, so it needs no lock."""

    def __init__(self, heap: Heap, need: Need) -> None:
        self._heap, self._need = heap, need
        self.on_device = False  # whether the device has this batch's value
        self._written_by_device = False
        self._shared = need.host_writes or need.host_reads
        self._mapped = self._shared and heap.cuda.integrated
        self.host: Array | None = None  # as the stage graphs type it
        self._pinned: Array | None = None  # as the plans do: TensorRT 8 narrows INT64 to INT32
        dtype = need.layout.dtype if need.layout else need.spec.dtype
        self.device = DeviceArray(heap, need.spec.static_shape or (), dtype)

    def allocate(self) -> None:
        spec, layout, cuda = self._need.spec, self._need.layout, self._heap.cuda
        if (shape := spec.static_shape) is None:
            return
        if layout is not None:
            if self._shared:
                self._pinned = pinned_array(cuda, shape, layout.dtype, layout.nbytes)
            if self._pinned is not None and self._mapped:
                self.device.address = cuda.mapped_address(self._pinned.ctypes.data)
            else:
                self.device.address = self._heap.allocate(layout.nbytes)
            self.device.capacity = layout.nbytes
        if self._shared:
            same = self._pinned is not None and self._pinned.dtype == spec.dtype
            self.host = self._pinned if same else np.zeros(shape, spec.dtype)

    def host_wrote(self, array: Array | None) -> None:
        self.host, self.on_device, self._written_by_device = array, False, False

    def send_to_device(self, stream: Any) -> None:
        if self.on_device:
            return
        assert self.host is not None
        if self._pinned is None:  # its size depends on the data
            array = np.asarray(self.host, self.device.dtype, order="C")
            self.device.shape = array.shape
            address = self.device.reserve(array.nbytes)
            self._heap.cuda.copy_now(address, array.ctypes.data, array.nbytes, stream)
        else:
            if self._pinned is not self.host:
                self._pinned[...] = self.host
            if not self._mapped:
                source = self._pinned.ctypes.data
                self._heap.cuda.copy(self.device.address, source, self._pinned.nbytes, stream)
        self.on_device = True

    def device_wrote(self) -> None:
        self.on_device = self._written_by_device = True

    def download(self, stream: Any) -> None:
        """Queue the copy that the host will need, behind the work that writes the tensor."""
        if self._need.host_reads and self._pinned is not None and not self._mapped:
            to = self._pinned.ctypes.data
            self._heap.cuda.copy(to, self.device.address, self._pinned.nbytes, stream)

    def read_on_host(self) -> Array:
        """Return the value. The work that wrote it must have finished."""
        if self._written_by_device:
            if self._pinned is None or self.host is None:
                self.host = self.device.numpy().astype(self._need.spec.dtype, copy=False)
            elif self._pinned is not self.host:
                self.host[...] = self._pinned
            self._written_by_device = False
        assert self.host is not None
        return self.host

    def read_on_device(self) -> DeviceArray:
        if not self.on_device:
            self.send_to_device(LEGACY_STREAM)
            self._heap.cuda.synchronize(LEGACY_STREAM)
        return self.device

    def peek(self) -> Array:
        spec, layout = self._need.spec, self._need.layout
        if not self.on_device or layout is None:
            return self.read_on_host()
        shape = self.device.shape
        padded = padded_shape(shape, layout.format)
        array = DeviceArray(self._heap, padded, layout.dtype, self.device.address).numpy()
        if layout.format in VECTOR_WIDTHS:
            array = np.moveaxis(array, -1, -3).reshape(*shape[:-3], -1, *shape[-2:])
            array = array[..., : shape[-3], :, :]
        array = array.astype(spec.dtype)
        return array if layout.scale is None else array * array.dtype.type(layout.scale)

    def copy_from_device(self, interface: Mapping[str, Any]) -> None:
        assert self.host is not None
        dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
        direct = self._need.layout is not None and not self._need.host_reads
        direct = direct and dtype == self.device.dtype
        if not (direct or dtype == self.host.dtype) or not _is_contiguous(interface):
            raise InputError(
                f"input {self._need.spec.name!r} is in GPU memory, so it must be contiguous and "
                f"exactly {self.host.dtype}.",
                "Convert it there first, for example with .contiguous().",
            )
        to = self.device.address if direct else self.host.ctypes.data
        given, whole = math.prod(shape) * dtype.itemsize, self.host.size * dtype.itemsize
        # The producer's stream orders the copy after its work. A partial batch is repeated.
        stream = stream_of(interface)
        for start in range(0, whole, given or 1):
            nbytes = min(given, whole - start)
            self._heap.cuda.copy_now(to + start, interface["data"][0], nbytes, stream)
        self.on_device = direct

    def drop_host_memory(self) -> None:
        self.host = self._pinned = None


class CudaSlot:
    def __init__(self, manifest: Manifest, device_outputs: bool, fences: Sequence[Any]) -> None:
        self._manifest, self._device_outputs = manifest, device_outputs
        self.tensors: dict[str, SlotTensor] = {}
        self.fences = fences  # one for each stage
        self.regions: RegionTable | None = None

    def inputs(self, *, resized: bool = False) -> dict[str, Array]:
        arrays = {}
        for spec in self._manifest.entries(resized=resized):
            tensor = self.tensors[spec.name]
            assert tensor.host is not None
            tensor.host_wrote(tensor.host)
            arrays[spec.name] = tensor.host
        if self.regions is not None:
            self.regions.clear()
        return arrays

    def await_regions(self, stream: Any) -> None:
        """If the kernel is to fill the image's tensor, hold a stream until its frames are up."""
        if self.regions is not None and self.regions.frames:
            self.tensors[self._manifest.image_input.name].on_device = True
            self.regions.await_frames(stream)

    def run_on_host(self, stage: Stage, program: HostProgram) -> None:
        arrays = {tensor.name: self.tensors[tensor.name].read_on_host() for tensor in stage.inputs}
        for spec in stage.outputs:
            if (
                spec.static_shape is not None
                and (buffer := self.tensors[spec.name].host) is not None
            ):
                arrays[spec.name] = buffer
        program.run(arrays)
        for spec in stage.outputs:
            self.tensors[spec.name].host_wrote(arrays[spec.name])

    def copy_from_device(self, name: str, interface: Mapping[str, Any]) -> None:
        self.tensors[name].copy_from_device(interface)

    def outputs(self) -> dict[str, Any]:
        read = SlotTensor.read_on_device if self._device_outputs else SlotTensor.read_on_host
        return {spec.name: read(self.tensors[spec.name]) for spec in self._manifest.outputs}

    def peek(self, name: str) -> Array:
        return self.tensors[name].peek()


def _is_contiguous(interface: Mapping[str, Any]) -> bool:
    shape, strides = interface["shape"], interface.get("strides")
    size = np.dtype(interface["typestr"]).itemsize
    return strides is None or all(
        shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * size
        for axis, stride in enumerate(strides)
    )
