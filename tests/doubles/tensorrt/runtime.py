"""Engines and their execution contexts."""

import json
import math
import time
import weakref
from functools import lru_cache

import numpy as np
import onnxruntime

from tests.doubles.gpu import Refused, Resource, Work
from tests.doubles.tensorrt.binding import Field, only, start_cuda
from tests.doubles.tensorrt.placement import profile

_TYPES = {"FLOAT": "f4", "HALF": "f2", "INT8": "i1", "UINT8": "u1", "INT32": "i4", "INT64": "i8"}
_GRAPH_TYPES = {"float": "f4", "float16": "f2"}
_WIDTHS = {"LINEAR": 1, "CHW4": 4, "CHW16": 16, "CHW32": 32, "DLA_HWC4": 4}
_ACTIVATION_BYTES = 1024


class IOutputAllocator:
    _for_subclassing = True


class IProfiler:
    _for_subclassing = True


class Runtime:
    DLA_core = Field(0)

    def __init__(self, logger):
        start_cuda(self._trt)

    @property
    def num_DLA_cores(self):
        return self._trt._controls.dla_cores

    def deserialize_cuda_engine(self, serialized_engine):
        trt = self._trt
        text, _, model = bytes(serialized_engine).partition(b"\n")
        header = json.loads(text) if text.startswith(b'{"version"') else {}
        if header.get("version") != trt.__version__:
            return trt._log("ERROR", "Serialization (The plan is not compatible with this version)")
        loadables = sum(layer["LayerType"] == "DLA" for layer in header["layers"])
        device = f"dla{self.DLA_core}" if loadables else "gpu"
        engines = [x for x in trt._controls.gpu.objects if getattr(x, "_device", "") == device]
        if loadables + sum(engine._loadables for engine in engines) > 16:
            return trt._log("ERROR", "DLA (Failed to load the loadable)")
        return trt.ICudaEngine(header, model, device, loadables)


class EngineInspector:
    def __init__(self, engine):
        self._engine = weakref.ref(engine)
        self._kept = engine if self._trt._controls.version >= (8, 6) else None

    def __del__(self):
        self._header()

    def get_engine_information(self, format):
        assert format.name == "JSON"
        header = self._header()
        layers = [x if header["detailed"] else x["Name"] for x in header["layers"]]
        return json.dumps({"Layers": layers})

    def _header(self):
        if (engine := self._engine()) is not None:
            return engine._header
        self._trt._controls.gpu.fault("use after free: an inspector outlived its engine")
        return {"layers": []}


class ICudaEngine:
    device_memory_size = Field(_ACTIVATION_BYTES, writable=False, until=(11,))
    device_memory_size_v2 = Field(_ACTIVATION_BYTES, writable=False, since=(10,))
    num_io_tensors = Field(writable=False)

    def __init__(self, header, model, device, loadables):
        self._header, self._device, self._loadables = header, device, loadables
        self._session = session = _session(model)
        self._ports = {
            value.name: _port(value, {**header["edges"][value.name], "device": device})
            for value in (*session.get_inputs(), *session.get_outputs())
        }
        self._num_io_tensors = len(self._ports)
        self._trt._controls.gpu.objects.add(self)

    def create_engine_inspector(self):
        return self._trt.EngineInspector(self)

    def create_execution_context(self):
        return self._context(own_memory=True)

    @only(since=(10,), name="create_execution_context")
    def _create_by_strategy(self, strategy=None):
        return self._context(own_memory=strategy is None or strategy.name == "STATIC")

    @only(until=(11,))
    def create_execution_context_without_device_memory(self):
        return self._context(own_memory=False)

    def _context(self, own_memory):
        try:
            self._trt._controls.gpu.called("create_execution_context")
        except Refused:
            return self._trt._log("ERROR", "OutOfMemory (no further information)")
        return self._trt.IExecutionContext(self, own_memory)

    def get_tensor_name(self, index):
        return list(self._ports)[index]

    def get_tensor_mode(self, name):
        is_input = any(value.name == name for value in self._session.get_inputs())
        return self._trt.TensorIOMode["INPUT" if is_input else "OUTPUT"]

    def get_tensor_shape(self, name):
        return self._ports[name]["shape"]

    def get_tensor_dtype(self, name):
        return self._trt.DataType[self._ports[name]["dtype"]]

    def get_tensor_format(self, name):
        # An Orin reported the DLA's image format by the name of the GPU's.
        return self._trt.TensorFormat[self._ports[name]["format"].replace("DLA_HWC4", "CHW4")]

    def get_tensor_vectorized_dim(self, name):
        return -1 if self._ports[name]["format"] == "LINEAR" else 1

    def get_tensor_components_per_element(self, name):
        return -1 if self._ports[name]["format"] == "LINEAR" else self._ports[name]["width"]


class IExecutionContext:
    device_memory = Field()
    nvtx_verbosity = Field()
    profiler = Field()

    def __init__(self, engine, own_memory):
        self._engine, self._gpu = engine, self._trt._controls.gpu
        self._addresses, self._allocators = {}, {}
        self._state, self._own_memory = Resource("an execution context"), own_memory
        self._captured = False
        weakref.finalize(self, self._gpu.retire, self._state)
        self._gpu.objects.add(self)

    def get_tensor_strides(self, name):
        port = self._engine._ports[name]
        vectors = _stored_shape(port)[: len(port["shape"])]
        return tuple(math.prod(vectors[axis + 1 :]) for axis in range(len(vectors)))

    @only(since=(10,))
    def set_device_memory(self, memory, size):
        assert size >= _ACTIVATION_BYTES
        self.device_memory = memory

    def set_output_allocator(self, name, output_allocator):
        self._allocators[name] = output_allocator
        return True

    def set_tensor_address(self, name, memory):
        assert type(memory) is int
        try:
            with self._gpu.lock:
                block, _ = self._gpu.operand(memory, 0, f"tensor {name}")
        except Refused as error:
            return bool(self._trt._log("ERROR", f"setTensorAddress: {error}"))
        if self._captured:
            self._captured = "changed"
        port = self._engine._ports[name]
        if (
            self._engine._device != "gpu" and port["format"] != "LINEAR"
        ):  # else the GPU reformats it
            if block.kind != "device" or self._addresses.get(name, memory) != memory:
                self._gpu.fault("the DLA is only known to take device memory that is bound once")
            block.registrations.add(self)
        self._addresses[name] = memory
        return True

    def execute_async_v3(self, stream_handle):
        assert type(stream_handle) is int
        if self._engine._device != "gpu":
            self._take_a_turn(self._trt._controls)
        try:
            with self._gpu.lock:
                self._gpu.called("execute_async_v3")
                self._enqueue(self._gpu.stream(stream_handle))
        except Refused as error:
            return bool(self._trt._log("ERROR", f"Error Code 1: Cuda Runtime ({error})"))
        for name, ms in profile(self._engine._header["layers"]) if self.profiler else ():
            self.profiler.report_layer_time(name, ms)
        return True

    def _take_a_turn(self, controls):
        if not controls.queueing_on_dla.acquire(blocking=False):
            self._gpu.fault("two threads queued DLA work at once")
            return
        if controls.queueing_seconds:
            time.sleep(controls.queueing_seconds)
        controls.queueing_on_dla.release()

    def _enqueue(self, stream):
        gpu, controls, device = self._gpu, self._trt._controls, self._engine._device
        session, ports = self._engine._session, self._engine._ports
        unsized = [name for name, port in ports.items() if -1 in port["shape"]]
        if stream.captured is not None and self.profiler:
            gpu.fault("a profiler waits for its kernels, which a capture forbids")
        if stream.captured is not None and (device != "gpu" or unsized or not controls.capturable):
            stream.captured.append(None)
            if controls.capturable:
                gpu.fault("tried to capture what never can be")
            raise Refused("cudaErrorStreamCaptureInvalidated")
        if any(name not in {**self._addresses, **self._allocators} for name in ports):
            raise gpu.fault("a tensor has neither an address nor an allocator")
        blocks, views = {}, {}
        for name, address in self._addresses.items():
            size = math.prod(_stored_shape(ports[name])) * ports[name]["stored"].itemsize
            blocks[name], views[name] = gpu.operand(address, size, f"tensor {name}")
        inputs = [value.name for value in session.get_inputs()]
        outputs = [value.name for value in session.get_outputs()]
        results, context, in_graph = {}, weakref.ref(self), stream.captured is not None
        self._captured = self._captured or in_graph

        def run():
            if in_graph and getattr(context(), "_captured", None) is not True:
                gpu.fault("a CUDA graph ran after its execution context had changed")
            controls.runs[device] += 1
            feed = {name: _read(views[name], ports[name]) for name in inputs}
            results.update(zip(outputs, session.run(None, feed)))
            for name in set(outputs) - set(unsized):
                views[name][:] = _stored(results[name], ports[name])

        writes = [self._state, *(blocks[name] for name in outputs if name in blocks)]
        if not self._own_memory:
            writes.append(gpu.operand(self.device_memory or 0, _ACTIVATION_BYTES, "activations")[0])
        work = Work(f"engine on {device}", run, [blocks[n] for n in inputs], writes, kernel=True)
        mark = gpu.enqueue(stream, work)
        for name in unsized:
            gpu.synchronize(mark)  # as TensorRT does, to learn the size
            self._deliver(name, results[name], stream)

    def _deliver(self, name, result, stream):
        data, allocator = _stored(result, self._engine._ports[name]), self._allocators[name]
        if self._trt._controls.version < (10,):
            address = allocator.reallocate_output(name, 0, len(data), 256)
        else:
            address = allocator.reallocate_output_async(name, 0, len(data), 256, int(stream))
        if not address:
            raise Refused("cudaErrorMemoryAllocation")
        block, view = self._gpu.operand(address, len(data), f"tensor {name}")
        self._gpu.enqueue(stream, Work("deliver", lambda: np.copyto(view, data), writes=[block]))
        allocator.notify_shape(name, result.shape)


@lru_cache(maxsize=16)
def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _port(value, edge):
    element = value.type[len("tensor(") : -1]
    grey = edge["format"] == "DLA_HWC4" and value.shape[1] == 1
    return {
        **edge,
        "shape": tuple(size if isinstance(size, int) else -1 for size in value.shape),
        "width": 1 if grey else _WIDTHS[edge["format"]],
        "stored": np.dtype(_TYPES.get(edge["dtype"], bool)),
        "computed": np.dtype(_GRAPH_TYPES.get(element, element)),
    }


def _stored_shape(port):
    if port["format"] == "LINEAR":
        return port["shape"]
    n, c, h, w = port["shape"]
    if port["format"] == "DLA_HWC4":
        w = math.ceil(w * port["width"] / 64) * 64 // port["width"]
    return n, math.ceil(c / port["width"]), h, w, port["width"]


def _implicit_scale(port):
    return port["range"] / 127 if (port["dtype"], port["computed"].kind) == ("INT8", "f") else None


def _read(view, port):
    array = view.view(port["stored"]).reshape(_stored_shape(port))
    if port["format"] != "LINEAR":
        channels = np.arange(port["shape"][1])
        array = array[:, channels // port["width"], :, :, channels % port["width"]].swapaxes(0, 1)
        array = array[..., : port["shape"][3]]
    array = np.array(array, port["computed"], order="C")
    return array if (scale := _implicit_scale(port)) is None else array * np.float32(scale)


def _stored(array, port):
    """Return the bytes of a result."""
    if (scale := _implicit_scale(port)) is not None:
        array = np.clip(np.rint(array / scale), -128, 127)
    if port["format"] != "LINEAR":
        padded = np.zeros(_stored_shape(port), array.dtype)
        for channel in range(array.shape[1]):
            padded[:, channel // port["width"], :, :, channel % port["width"]] = array[:, channel]
        array = padded
    return np.frombuffer(array.astype(port["stored"]).tobytes(), np.uint8)
