"""Arrays in device memory and in pinned host memory."""

from __future__ import annotations

import math
import weakref
from typing import Any, Mapping, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.runtime.cuda.api import LEGACY_STREAM, Cuda, open_cuda

_PER_THREAD_STREAM = 2


class Heap:
    """Owns one pipeline's device memory, and recycles the arrays that it hands to the caller."""

    def __init__(self, cuda: Cuda) -> None:
        self.cuda = cuda
        self._owned: list[int] = []
        self._spare: dict[int, list[int]] = {}  # by size; cudaFree would stall the whole device
        self._closed = False

    def allocate(self, nbytes: int) -> int:
        """Return memory that lasts until `close`."""
        self._owned.append(address := self.cuda.allocate(nbytes))
        return address

    def lend(self, borrower: DeviceArray, nbytes: int) -> int:
        """Return memory that lasts as long as `borrower`."""
        size = 1 << (nbytes - 1).bit_length()
        try:
            address = self._spare.setdefault(size, []).pop()
        except IndexError:
            address = self.cuda.allocate(size)
        weakref.finalize(borrower, self._take_back, address, size)
        return address

    def close(self) -> None:
        self._closed = True
        for addresses in (self._owned, *self._spare.values()):
            self._free(addresses)

    def _take_back(self, address: int, size: int) -> None:
        self._spare[size].append(address)
        if self._closed:
            self._free(self._spare[size])

    def _free(self, addresses: list[int]) -> None:
        while addresses:
            self.cuda.free(addresses.pop())


class DeviceArray:
    """A tensor in GPU memory. CuPy, PyTorch and Numba take it without a copy."""

    def __init__(
        self, heap: Heap, shape: Sequence[int], dtype: Any, address: int = 0, capacity: int = 0
    ) -> None:
        self.shape = tuple(shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.address = address
        self.capacity = capacity  # bytes at the address, padding included
        self.heap = heap
        self._base: DeviceArray | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = (self.address if self.nbytes else 0, False)
        return {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}

    def __getitem__(self, rows: slice) -> DeviceArray:
        """Return a view of consecutive rows."""
        if not isinstance(rows, slice) or rows.step not in (None, 1):
            raise TypeError("a DeviceArray takes only a plain slice; wrap it with cupy.asarray")
        taken = range(self.shape[0])[rows]
        each = math.prod(self.shape[1:]) * self.dtype.itemsize
        shape, address = (len(taken), *self.shape[1:]), self.address + taken.start * each
        view = DeviceArray(self.heap, shape, self.dtype, address, len(taken) * each)
        view._base = self
        return view

    def take(self, places: Array, axis: int) -> DeviceArray:
        """Return a copy of those places along an axis. It is rare, so the host picks them."""
        array = self.numpy().take(places, axis)
        return DeviceArray(self.heap, array.shape, self.dtype, array.ctypes.data).copy()

    def reserve(self, nbytes: int) -> int:
        """Make room for an output whose size depends on the data, and return its address."""
        if nbytes > self.capacity or not self.address:
            # Doubling bounds what is left behind, which cannot be freed without a stall.
            capacity = max(nbytes, 2 * self.capacity)
            self.address, self.capacity = self.heap.allocate(capacity), capacity
        return self.address

    def copy(self) -> DeviceArray:
        """Return a copy that lives as long as the caller keeps it."""
        owned = DeviceArray(self.heap, self.shape, self.dtype, capacity=self.nbytes)
        owned.address = self.heap.lend(owned, self.nbytes)
        self.heap.cuda.copy_now(owned.address, self.address, self.nbytes)
        return owned

    def numpy(self) -> Array:
        """Return a copy on the host."""
        array = np.empty(self.shape, self.dtype)
        self.heap.cuda.copy_now(array.ctypes.data, self.address, self.nbytes)
        return array


class _Pinned:
    def __init__(self, cuda: Cuda, nbytes: int) -> None:
        address = cuda.allocate_pinned(nbytes)
        weakref.finalize(self, cuda.free_pinned, address).atexit = False
        data = (address, False)
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": data,
        }


def pinned_array(cuda: Cuda, shape: Sequence[int], dtype: str, capacity: int) -> Array:
    """Return zeroed pinned memory. It is freed with its last view, so that none can dangle."""
    memory = np.asarray(_Pinned(cuda, max(capacity, 1)))
    memory[:] = 0
    return np.ndarray(shape, dtype, memory)


def stream_of(interface: Mapping[str, Any]) -> int:
    """Return a stream that follows the producer's work. The legacy one follows every thread's."""
    stream = interface.get("stream")
    return LEGACY_STREAM if stream in (None, 0, _PER_THREAD_STREAM) else int(stream)


def download(interface: Mapping[str, Any]) -> Array:
    """Return a host copy of anything with a `__cuda_array_interface__`, after its stream's work."""
    shape, dtype = tuple(interface["shape"]), np.dtype(interface["typestr"])
    strides = interface.get("strides") or np.empty(shape, dtype).strides
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides)]
    before = -sum(reach for reach in reaches if reach < 0)
    memory = np.empty(sum(map(abs, reaches)) + dtype.itemsize, np.uint8)
    source, stream = interface["data"][0] - before, stream_of(interface)
    open_cuda().copy_now(memory.ctypes.data, source, memory.nbytes, stream)
    return np.ndarray(shape, dtype, memory, before, strides)
