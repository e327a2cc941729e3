"""The CUDA runtime calls that jedic makes, with each status turned into an exception."""

from __future__ import annotations

import logging
import os
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import ModuleType
from typing import Any, Callable

from jedic.board.jetson import find_board
from jedic.errors import JedicError, Unavailable, first_line

LEGACY_STREAM = 1  # cudaStreamLegacy, which orders itself with the caller's ordinary streams

_IN_JETPACK_5 = {"runtime": "cudart", "driver": "cuda", "nvrtc": "nvrtc"}

_log = logging.getLogger(__name__)


class CudaError(JedicError):
    pass


class Cuda:
    """The first visible GPU. Handles are the bindings' own objects, and addresses are ints."""

    def __init__(self, runtime: ModuleType) -> None:
        self._runtime = runtime
        self._thread = threading.local()
        properties = self._call("cudaGetDeviceProperties", 0)
        self.name = bytes(properties.name).partition(b"\0")[0].decode(errors="replace")
        self.capability = f"{properties.major}.{properties.minor}"
        self.integrated = bool(properties.integrated)  # one DRAM for host and device: a Jetson
        self.driver_version = _dotted(self._call("cudaDriverGetVersion"))
        self.bindings_version = _dotted(self._call("cudaRuntimeGetVersion"))

    def attach_thread(self) -> None:
        """Make the GPU current in this thread, before TensorRT or a plug-in works there."""
        if not hasattr(self._thread, "attached"):
            self._check("cudaSetDevice", self._runtime.cudaSetDevice(0)[0])
            self._thread.attached = True

    def sleep_while_waiting(self) -> None:
        """Keep CUDA's waits from spinning on a core, unless the application has chosen a way."""
        flags = int(self._call("cudaGetDeviceFlags"))
        if not flags & self._runtime.cudaDeviceScheduleMask:
            # A runtime that cannot change a running context only costs that core.
            self._runtime.cudaSetDeviceFlags(flags | self._runtime.cudaDeviceScheduleBlockingSync)
            self._runtime.cudaGetLastError()

    # Memory

    def allocate(self, nbytes: int) -> int:
        """Return zeroed device memory: padding must be zero. Even none has an address."""
        nbytes = max(nbytes, 1)
        address = int(self._call("cudaMalloc", nbytes))
        try:
            self._call("cudaMemsetAsync", address, 0, nbytes, LEGACY_STREAM)
            self.synchronize(LEGACY_STREAM)
        except BaseException:
            self.free(address)
            raise
        return address

    def free(self, address: int) -> None:
        self._release("cudaFree", address)

    def allocate_pinned(self, nbytes: int) -> int:
        flags = self._runtime.cudaHostAllocMapped if self.integrated else 0
        return int(self._call("cudaHostAlloc", max(nbytes, 1), flags))

    def free_pinned(self, address: int) -> None:
        self._release("cudaFreeHost", address)

    def mapped_address(self, pinned: int) -> int:
        return int(self._call("cudaHostGetDevicePointer", pinned, 0))

    def copy(self, to: int, source: int, nbytes: int, stream: Any) -> None:
        if nbytes:
            kind = self._runtime.cudaMemcpyKind.cudaMemcpyDefault
            self._call("cudaMemcpyAsync", to, source, nbytes, kind, stream)

    def copy_now(self, to: int, source: int, nbytes: int, stream: int = LEGACY_STREAM) -> None:
        self.copy(to, source, nbytes, stream)
        self.synchronize(stream)

    # Streams and events

    def new_stream(self) -> Any:
        return self._call("cudaStreamCreateWithFlags", self._runtime.cudaStreamNonBlocking)

    def destroy_stream(self, stream: Any) -> None:
        self._release("cudaStreamDestroy", stream)

    def new_event(self, timed: bool) -> Any:
        flags = 0 if timed else self._runtime.cudaEventDisableTiming
        return self._call("cudaEventCreateWithFlags", flags)

    def destroy_event(self, event: Any) -> None:
        self._release("cudaEventDestroy", event)

    def record(self, event: Any, stream: Any) -> None:
        self._call("cudaEventRecord", event, stream)

    def make_wait(self, stream: Any, event: Any) -> None:
        self._call("cudaStreamWaitEvent", stream, event, 0)

    def seconds_between(self, start: Any, end: Any) -> float:
        return float(self._call("cudaEventElapsedTime", start, end)) / 1000

    def has_passed(self, event: Any) -> bool:
        self.attach_thread()
        status = self._runtime.cudaEventQuery(event)[0]
        if status == self._runtime.cudaError_t.cudaErrorNotReady:
            return False
        self._check("cudaEventQuery", status)
        return True

    def synchronize(self, stream: Any) -> None:
        """Wait for a stream, however long that takes."""
        self._call("cudaStreamSynchronize", stream)

    # Graphs

    def capture(self, stream: Any, enqueue: Callable[[], None]) -> Any:
        """Return what `enqueue` queues as a graph to launch. Nothing runs."""
        mode = self._runtime.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        self._call("cudaStreamBeginCapture", stream, mode)
        graph = None
        try:
            try:
                enqueue()
            finally:
                graph = self._call("cudaStreamEndCapture", stream)
            # Plain cudaGraphInstantiate changed its arguments in CUDA 12.
            return self._call("cudaGraphInstantiateWithFlags", graph, 0)
        finally:
            if graph is not None:
                self._release("cudaGraphDestroy", graph)
            self._runtime.cudaGetLastError()  # or TensorRT would take a failure here for its own

    def launch_graph(self, graph: Any, stream: Any) -> None:
        self._call("cudaGraphLaunch", graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        self._release("cudaGraphExecDestroy", graph)

    def _call(self, function: str, *arguments: Any) -> Any:
        self.attach_thread()
        status, *results = getattr(self._runtime, function)(*arguments)
        self._check(function, status)
        return results[0] if results else None

    def _release(self, function: str, handle: Any) -> None:
        """After a device fault every call repeats it, which must not stop the clean-up."""
        try:
            self._call(function, handle)
        except CudaError as error:
            _log.debug("%s", error)

    def _check(self, function: str, status: Any) -> None:
        if status == self._runtime.cudaError_t.cudaSuccess:
            return
        text = self._runtime.cudaGetErrorString(status)[1].decode(errors="replace")
        full = status == self._runtime.cudaError_t.cudaErrorMemoryAllocation
        raise CudaError(
            f"CUDA reports {status.name} ({text}) in {function}.",
            "Use fewer buffers or streams, or a smaller batch, or stop other programs."
            if full
            else "Check the machine with: jedic doctor",
        )


def open_cuda() -> Cuda:
    """Return the GPU, or raise Unavailable with the command that fixes what is missing."""
    prepare_environment()
    return _open(bindings("runtime"))


def bindings(part: str) -> ModuleType:
    """Import those of the "runtime", the "driver" or "nvrtc"."""
    for name in (f"cuda.bindings.{part}", f"cuda.{_IN_JETPACK_5[part]}"):
        with suppress(ImportError):
            return import_module(name)
    raise Unavailable(
        "CUDA's Python bindings are not installed.", f"Install them with: {bindings_command()}"
    )


def prepare_environment() -> None:
    """Give streams their own hardware queues, so that a DLA's wait holds up no GPU stage.

    CUDA reads this once, when it starts.
    """
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


def bindings_command() -> str:
    """The bindings' major version has to be that of the board's CUDA."""
    board = find_board()
    release = board.l4t[0] if board and board.l4t else None
    if release is None and sys.version_info >= (3, 9):  # cuda-bindings has no wheel for 3.8
        return "pip install cuda-bindings"
    if release is None or release <= 35:
        return "pip install cuda-python==11.8.2"
    return f"pip install 'cuda-bindings=={12 if release < 38 else 13}.*'"


@lru_cache(maxsize=1)
def _open(runtime: ModuleType) -> Cuda:
    try:
        return Cuda(runtime)
    except (CudaError, RuntimeError) as error:  # old bindings raise when there is no driver
        raise Unavailable(
            "this machine has no usable CUDA GPU.",
            first_line(error),
            f"If it has a GPU, match the bindings to its driver: {bindings_command()}",
        ) from None


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"
