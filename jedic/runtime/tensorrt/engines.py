"""Load TensorRT plans, and queue them on CUDA streams."""

from __future__ import annotations

import platform
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, ContextManager, Mapping, Sequence

import msgspec
import numpy as np

from jedic.board.jetson import find_board
from jedic.bundle.manifest import Manifest, Stage
from jedic.bundle.plans import IMAGE_FORMAT, Layout, Plan
from jedic.errors import JedicError, Unavailable, listed
from jedic.mapping import kind_of
from jedic.runtime.cuda.api import open_cuda
from jedic.runtime.cuda.memory import DeviceArray, Heap
from jedic.runtime.programs import CudaProgram, Enqueue, Loader
from jedic.runtime.tensorrt.library import RTX, TENSORRT, Library, open_library
from jedic.runtime.tensorrt.log import first_error
from jedic.targets import TARGETS, find_target

# DeepStream holds such a lock too, as queueing DLA work from several threads at once has failed.
_QUEUEING_ON_DLA = threading.Lock()


class TensorRTLoader(Loader):
    module = TENSORRT

    def check(self, manifest: Manifest) -> None:
        board = find_board()
        if board is None and find_target(manifest.target).jetson:
            raise Unavailable(
                "this machine is not a Jetson.", "Copy the bundle to the board, and build it there."
            )
        cuda, library = open_cuda(), open_library(self.module)
        library.check_gpu(cuda.capability)
        devices = {device for stage in manifest.stages for device in stage.devices}
        if wanted := sorted(device for device in devices if kind_of(device) == "dla"):
            # Without this, TensorRT would build and run such a stage on the GPU and say nothing.
            row = TARGETS[board.target if board and board.target else "gpu"]
            here = replace(row, tensorrt=library.version[:3], dla_cores=library.dla_cores())
            if missing := [device for device in wanted if device not in here.devices]:
                raise Unavailable(
                    f"the bundle needs {listed(missing)}, but with TensorRT "
                    f"{library.trt.__version__} this machine has only {listed(here.devices)}.",
                    "See why with `jedic doctor`, or compile with another --split.",
                )

    def identity(self) -> dict[str, str]:
        cuda, board = open_cuda(), find_board()
        identity = {
            "TensorRT": open_library(self.module).trt.__version__,
            "GPU": f"{cuda.name} (SM {cuda.capability})",
            "CPU": platform.machine(),
        }
        if board is not None:  # the DLA's firmware comes with the release
            module = str(board.target).replace("-super", "")  # only the clocks differ
            identity.update(module=module, L4T=".".join(map(str, board.l4t)))
        return identity

    def load(self, plan: Path, stage: Stage, device: str, plugins: Sequence[Path]) -> Engine:
        library = open_library(self.module)
        library.load_plugins(plugins)
        built = stage.plans[kind_of(device)]
        try:
            return Engine(library, plan.read_bytes(), device, built, stage.cuda_graph)
        except JedicError as error:
            if absent := sorted(set(built.plugins) - {path.name for path in plugins}):
                hint = f"It was built with {listed(absent)}: pass each with --plugin."
                raise JedicError(error.message, hint) from None
            raise


class RtxLoader(TensorRTLoader):
    module = RTX

    def identity(self) -> dict[str, str]:
        """An RTX plan is built ahead of time, and finished for the GPU when it is loaded."""
        return {"TensorRT-RTX": open_library(RTX).trt.__version__, "CPU": platform.machine()}


def deserialize(library: Library, plan: bytes | memoryview, device: str) -> Any:
    """Return the engine. It keeps its runtime alive, which it shares with no other."""
    with library.log.listening() as lines:
        runtime = library.new_runtime()
        if kind_of(device) == "dla":
            runtime.DLA_core = int(device[-1])  # it is read when a plan is loaded, and never again
        engine = runtime.deserialize_cuda_engine(plan)
    if engine is None:
        raise JedicError(
            f"{library.title} cannot load the plan: {first_error(lines)}",
            "If memory is short, free some. Otherwise build again: jedic build --force BUNDLE",
        )
    return engine


def describe(library: Library, engine: Any) -> str:
    """Return the inspector's JSON. In 8.5 an inspector must go before its engine does."""
    json_format = library.trt.LayerInformationFormat.JSON
    return str(engine.create_engine_inspector().get_engine_information(json_format))


class Engine(CudaProgram):
    """With CUDA graphs each slot has a context, and those of one stream share their activations."""

    def __init__(
        self, library: Library, plan: bytes, device: str, built: Plan, cuda_graph: bool
    ) -> None:
        self._library, self._asked, self._gpu_edges = library, built.layouts, built.gpu_edges
        self._unsized = [name for name, layout in self._asked.items() if not layout.nbytes]
        # cuDLA refuses a capturing stream, and registers each address that it is given.
        self.fixed_addresses = kind_of(device) == "dla"
        self.capturable = cuda_graph and not (self.fixed_addresses or self._unsized)
        self.context_for_each_graph = self.capturable
        self._engine = deserialize(library, plan, device)
        self._heap = Heap(open_cuda())
        self._activations: dict[int, int] = {}  # their address, by stream
        self._contexts: list[_Context] = []
        self._spare: Any = None  # strides come from a context, which the first stream then gets

    def needs_fixed_address(self, name: str) -> bool:
        return self.fixed_addresses and name not in self._gpu_edges

    def layouts(self) -> dict[str, Layout]:
        self._spare = self._spare or self._create_context()
        # What an engine reports of the image format cannot be trusted: an Orin called it CHW4.
        return {n: self._layout(n) for n, x in self._asked.items() if x.format != IMAGE_FORMAT}

    def new_context(self, stream: int) -> Enqueue:
        turn = _QUEUEING_ON_DLA if self.fixed_addresses else nullcontext()
        context = _Context(
            self._library, self._spare or self._create_context(), stream, self._unsized, turn
        )
        self._spare = None
        self._contexts.append(context)
        if self.capturable:
            nbytes = self._library.activation_bytes(self._engine)
            if stream not in self._activations:
                self._activations[stream] = self._heap.allocate(nbytes)
            context.give_memory(self._activations[stream], nbytes)
        return context.enqueue

    def profile(self, report: Callable[[str, float], None]) -> None:
        """Have each later run wait for its kernels, and report the name and the ms of each."""

        class Profiler(self._library.trt.IProfiler):  # type: ignore[misc, name-defined]
            def report_layer_time(self, layer_name: str, ms: float) -> None:
                report(layer_name, ms)

        for context in self._contexts:
            context.attach(Profiler())

    def description(self) -> str:
        return describe(self._library, self._engine)

    def close(self) -> None:
        while self._contexts:
            self._contexts.pop().close()
        self._spare = None
        self._engine = None
        self._heap.close()

    def _create_context(self) -> Any:
        with self._library.log.listening() as lines:
            if self.capturable:
                context = self._library.bare_context(self._engine)
            else:
                context = self._engine.create_execution_context()
        if context is None:
            raise JedicError(
                f"{self._library.title} cannot make an execution context: {first_error(lines)}",
                "Use fewer --streams or --buffers, or a smaller batch.",
            )
        return context

    def _layout(self, name: str) -> Layout:
        dtype = self._library.numpy_type(self._engine.get_tensor_dtype(name))
        format = self._engine.get_tensor_format(name).name
        nbytes = self._asked[name].nbytes and self._elements(name) * np.dtype(dtype).itemsize
        return msgspec.structs.replace(self._asked[name], dtype=dtype, format=format, nbytes=nbytes)

    def _elements(self, name: str) -> int:
        """Count the elements that the engine may touch, padding included."""
        extents = list(self._engine.get_tensor_shape(name))
        if -1 in extents:
            raise JedicError(
                f"{self._library.title} lets the data decide the size of {name!r}, which the model "
                "declares as fixed.",
                "Give the layers that make it to the cpu, with --pin.",
            )
        axis, width = self._engine.get_tensor_vectorized_dim(name), 1
        if axis != -1:  # strides then count whole vectors
            width = self._engine.get_tensor_components_per_element(name)
            extents[axis] = -(-extents[axis] // width)
        strides = self._spare.get_tensor_strides(name)
        return int(max((n * stride for n, stride in zip(extents, strides)), default=1) * width)


class _Context:
    def __init__(
        self,
        library: Library,
        context: Any,
        stream: int,
        unsized: list[str],
        turn: ContextManager[Any],
    ) -> None:
        self._library, self._context, self._stream, self._turn = library, context, stream, turn
        self._bound: dict[str, int] = {}
        # A plan holds each kernel's details. To send them to NVTX would slow every launch.
        context.nvtx_verbosity = library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY
        self._allocators = {name: _new_allocator(library.trt) for name in unsized}
        for name, allocator in self._allocators.items():
            context.set_output_allocator(name, allocator)

    def attach(self, profiler: Any) -> None:
        self._context.profiler = profiler

    def give_memory(self, address: int, nbytes: int) -> None:
        self._library.give_memory(self._context, address, nbytes)

    def enqueue(self, arrays: Mapping[str, DeviceArray]) -> None:
        with self._turn:
            self._enqueue(arrays)

    def _enqueue(self, arrays: Mapping[str, DeviceArray]) -> None:
        for name, array in arrays.items():
            if name in self._allocators:
                self._allocators[name].array = array
            elif self._bound.get(name) != array.address:
                if not self._context.set_tensor_address(name, array.address):
                    raise JedicError(self._library.log.take_error())
                self._bound[name] = array.address
        if not self._context.execute_async_v3(self._stream):
            reason = self._library.log.take_error()
            errors = [each.error for each in self._allocators.values() if each.error]
            raise errors[0] if errors else JedicError(reason, "Check the board with: jedic doctor")

    def close(self) -> None:
        self._context = None


def _new_allocator(trt: Any) -> Any:
    """Return the object through which TensorRT asks for an output's memory and tells its shape."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        array: DeviceArray
        error: JedicError | None = None

        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            try:
                return self.array.reserve(size)
            except JedicError as error:  # the bindings would print it and carry on
                self.error = error
                return 0

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Sequence[int]) -> None:
            self.array.shape = tuple(shape)

    return Allocator()
