"""A plan of jedic's, run without jedic: TensorRT's and CUDA's own Python calls, from 8.5 to 11."""

from __future__ import annotations

import ctypes
import math
from contextlib import ExitStack
from importlib import import_module
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import cv2
import numpy as np

from benchmarks.peer_processing import Yolo
from benchmarks.reporting import line
from benchmarks.throughput import Contender
from jedic.arrays import Array
from jedic.runtime.tensorrt.library import TENSORRT, open_library

_ALL_CORES = -1  # OpenCV's default


def plain_loop(engine: Engine, yolo: Yolo, batch: int) -> Callable[[Iterable[Path | Array]], int]:
    """Read, upload, run, download and decode, one batch after another."""
    context = engine.new_context()

    def run(pictures: Iterable[Path | Array]) -> int:
        cv2.setNumThreads(_ALL_CORES)
        read, count = map(yolo.read, pictures), 0
        while taken := list(islice(read, batch)):
            outputs = context.infer([blob for blob, _ in taken])
            for row, (_, size) in enumerate(taken):
                count += len(yolo.detect([outputs[x][row : row + 1] for x in yolo.outputs], size))
        return count

    return run


def video_frames(file: Path, count: int) -> Iterator[Array]:
    capture = cv2.VideoCapture(str(file))
    yield from (capture.read()[1] for _ in range(count))
    capture.release()


def engine_alone(engine: Engine, tensor: Array, batch: int, streams: int) -> Contender:
    """CUDA graphs back to back, with no copy and no wait between them."""
    contexts = [engine.new_context() for _ in range(streams)]
    for context in contexts:
        # TensorRT puts off set-up until a run, and that cannot be captured.
        context.infer([tensor] * batch)
        context.capture()

    def run(files: Sequence[Path]) -> None:
        for context, _ in zip(cycle(contexts), files[::batch]):
            context.launch()
        for context in contexts:
            context.wait()

    return run


class _Cuda:
    """The runtime's bindings. What `make` returns is freed when `opened` closes."""

    def __init__(self, opened: ExitStack) -> None:
        try:
            self.api: Any = import_module("cuda.bindings.runtime")
        except ImportError:
            self.api = import_module("cuda.cudart")
        self._opened = opened

    def __call__(self, function: str, *arguments: Any) -> Any:
        status, *results = getattr(self.api, function)(*arguments)
        if int(status):
            raise RuntimeError(f"{function} gave {status.name}")
        return results[0] if results else None

    def make(self, function: str, *arguments: Any, free: str) -> Any:
        handle = self(function, *arguments)
        self._opened.callback(self, free, handle)
        return handle


class Engine:
    """It lasts, with its contexts, until `opened` closes."""

    def __init__(self, plan: Path, opened: ExitStack) -> None:
        # A process has one logger, and jedic's build has already given TensorRT its own.
        self.library, self.opened = open_library(TENSORRT), opened
        runtime = self.library.trt.Runtime(self.library.log.logger)
        self.engine = self.checked(runtime.deserialize_cuda_engine(plan.read_bytes()))
        opened.callback(delattr, self, "engine")

    def new_context(self) -> _Context:
        return _Context(self)

    def checked(self, result: Any) -> Any:
        if result is None or result is False:
            raise RuntimeError(self.library.log.take_error())
        return result


class _Buffer(NamedTuple):
    host: Array  # pinned
    device: int


class _Context:
    """An execution context with a stream and buffers of its own, for a plan with one input."""

    def __init__(self, owner: Engine) -> None:
        engine, self._checked = owner.engine, owner.checked
        self._cuda = cuda = _Cuda(owner.opened)
        self._stream = cuda.make(
            "cudaStreamCreateWithFlags", cuda.api.cudaStreamNonBlocking, free="cudaStreamDestroy"
        )
        self._done = cuda.make(
            "cudaEventCreateWithFlags", cuda.api.cudaEventDisableTiming, free="cudaEventDestroy"
        )
        self._context = self._checked(engine.create_execution_context())
        self._outputs: dict[str, _Buffer] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            dtype = owner.library.numpy_type(engine.get_tensor_dtype(name))
            buffer = self._allocate(tuple(engine.get_tensor_shape(name)), np.dtype(dtype))
            self._checked(self._context.set_tensor_address(name, buffer.device))
            if engine.get_tensor_mode(name) == owner.library.trt.TensorIOMode.INPUT:
                self._input = buffer
            else:
                self._outputs[name] = buffer
        self._graph: Any = None
        owner.opened.callback(delattr, self, "_context")

    def infer(self, rows: Sequence[Array]) -> Mapping[str, Array]:
        """Return the outputs, which the next call overwrites."""
        host, device = self._input
        np.concatenate(rows, out=host[: len(rows)])
        self._copy(device, host.ctypes.data, host.nbytes)
        self.launch()
        for host, device in self._outputs.values():
            self._copy(host.ctypes.data, device, host.nbytes)
        self.wait()
        return {name: buffer.host for name, buffer in self._outputs.items()}

    def capture(self) -> None:
        """Launch a CUDA graph from now on, or like jedic do without if none can be made."""
        cuda = self._cuda
        mode = cuda.api.cudaStreamCaptureMode.cudaStreamCaptureModeThreadLocal
        cuda("cudaStreamBeginCapture", self._stream, mode)
        is_queued = self._context.execute_async_v3(int(self._stream))
        try:
            graph = cuda.make("cudaStreamEndCapture", self._stream, free="cudaGraphDestroy")
            self._checked(is_queued)
            self._graph = cuda.make(
                "cudaGraphInstantiateWithFlags", graph, 0, free="cudaGraphExecDestroy"
            )
        except RuntimeError as error:
            line("the engine alone", f"runs without a CUDA graph: {error}")

    def launch(self) -> None:
        if self._graph is None:
            self._checked(self._context.execute_async_v3(int(self._stream)))
        else:
            self._cuda("cudaGraphLaunch", self._graph, self._stream)

    def wait(self) -> None:
        """Spin, as CUDA does by default: jedic has made its waits sleep in the whole process."""
        api = self._cuda.api
        self._cuda("cudaEventRecord", self._done, self._stream)
        while api.cudaEventQuery(self._done)[0] == api.cudaError_t.cudaErrorNotReady:
            pass
        self._cuda("cudaEventQuery", self._done)

    def _allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> _Buffer:
        nbytes = math.prod(shape) * dtype.itemsize
        pinned = self._cuda.make("cudaHostAlloc", nbytes, 0, free="cudaFreeHost")
        host = np.ndarray(shape, dtype, memoryview((ctypes.c_byte * nbytes).from_address(pinned)))
        return _Buffer(host, int(self._cuda.make("cudaMalloc", nbytes, free="cudaFree")))

    def _copy(self, to: int, source: int, nbytes: int) -> None:
        kind = self._cuda.api.cudaMemcpyKind.cudaMemcpyDefault
        self._cuda("cudaMemcpyAsync", to, source, nbytes, kind, self._stream)
