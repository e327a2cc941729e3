"""The builder. A plan is a line of JSON and then the ONNX model."""

import json

import numpy as np

from tests.doubles.tensorrt.binding import Field, only, start_cuda
from tests.doubles.tensorrt.implicit_int8 import round_by_ranges
from tests.doubles.tensorrt.objections import objection
from tests.doubles.tensorrt.placement import fuse, place


class ILogger:
    _for_subclassing = True


@only(since=(10,))
class IProgressMonitor:
    _for_subclassing = True


class ITimingCache:
    def __init__(self, version, timed):
        self._version, self._timed = version, set(timed)

    def serialize(self):
        return memoryview(json.dumps([self._version, sorted(self._timed)]).encode())


class IBuilderConfig:
    default_device_type = Field()
    profiling_verbosity = Field()
    max_aux_streams = Field(since=(8, 6))
    progress_monitor = Field(since=(10,))

    def __init__(self):
        self._flags, self._pools, self._on_gpu = {"TF32"}, {}, set()
        self._core, self._cache = -1, None

    @property
    def DLA_core(self):
        return self._core

    @DLA_core.setter
    def DLA_core(self, core):
        if core < self._trt._controls.dla_cores:  # otherwise nothing happens, and nothing is said
            self._core = core

    def set_flag(self, flag):
        self._flags.add(flag.name)

    def clear_flag(self, flag):
        self._flags.discard(flag.name)

    def set_memory_pool_limit(self, pool, pool_size):
        self._pools[pool.name] = pool_size

    def set_device_type(self, layer, device_type):
        assert device_type.name == "GPU"
        self._on_gpu.add(layer.name)

    def create_timing_cache(self, serialized_timing_cache):
        try:
            return self._trt.ITimingCache(*json.loads(serialized_timing_cache))
        except ValueError:
            if serialized_timing_cache:
                self._trt._log("WARNING", "Failed to deserialize timing cache.")
            return self._trt.ITimingCache(self._trt.__version__, [])

    def set_timing_cache(self, cache, ignore_mismatch):
        if cache._version != self._trt.__version__:
            self._trt._log("ERROR", "Timing cache header mismatch.")
            return False
        self._cache = cache
        return True

    def get_timing_cache(self):
        return self._cache


class Builder:
    def __init__(self, logger):
        start_cuda(self._trt)

    def create_network(self, flags=0):
        return self._trt.INetworkDefinition(flags)

    def create_builder_config(self):
        return self._trt.IBuilderConfig()

    def build_serialized_network(self, network, config):
        controls, parser = self._trt._controls, network._parser()
        assert parser is not None, "the parser owns the weights, and is gone"
        on_dla = getattr(config.default_device_type, "name", "") == "DLA" and config.DLA_core >= 0
        edges = {tensor.name: self._edge(tensor) for tensor in network._inputs + network._outputs}
        controls.attempts += 1
        error = objection(controls, network, config, edges, on_dla) or self._time(network, config)
        if error is not None:
            self._trt._log("ERROR", error)
            return None
        header = {
            "version": self._trt.__version__,
            "core": config.DLA_core,
            "edges": edges,
            "layers": (place if on_dla else fuse)(self._trt, network, config, edges),
            "detailed": getattr(config.profiling_verbosity, "name", "") == "DETAILED",
            "flags": sorted(config._flags),
            "pools": config._pools,
            "aux_streams": getattr(config, "max_aux_streams", None),
            "stored_as": {x.name: x._stored_as for x in network._layers if x._stored_as},
            "ranges": {t.name: t._range for t in network._tensors() if t._range},
            "pins": {
                x.name: x.precision.name for x in network._layers if getattr(x, "precision", 0)
            },
        }
        spoilt = _padded_in_int8(network) if on_dla and controls.xavier else ()
        model = _executable(parser._model, "FP16" in config._flags, spoilt)
        if on_dla and "INT8" in config._flags:
            round_by_ranges(model.graph, network._layers)
        plan = json.dumps(header).encode() + b"\n" + model.SerializeToString()
        controls.builds.append({**header, "plan": plan})
        return memoryview(plan)

    def _edge(self, tensor):
        (format,) = (f for f in self._trt.TensorFormat if tensor.allowed_formats == 1 << int(f))
        return {"dtype": tensor.dtype.name, "format": format.name, "range": tensor._range}

    def _time(self, network, config):
        monitor = getattr(config, "progress_monitor", None)
        timed = config._cache._timed if config._cache else set()
        if monitor:
            monitor.phase_start("Building engine", None, len(network._layers))
        for step, layer in enumerate(network._layers):
            self._trt._controls.timed += layer.name not in timed
            timed.add(layer.name)
            if monitor and not monitor.step_complete("Building engine", step):
                return "The build was cancelled."
        if monitor:
            monitor.phase_finish("Building engine")
        return None


def _padded_in_int8(network):
    """JEDI's authors lost accuracy in such convolutions. How much, and why, is not known."""
    return [
        layer.name
        for layer in network._layers
        if layer._op == "Conv" and max(layer._attributes.get("pads", [0])) >= 3
        if layer._inputs[0]._range and not layer.precision
    ]


def _executable(parsed, half, spoilt):
    import onnx  # running plans must not need it

    model = onnx.ModelProto()
    model.CopyFrom(parsed)
    mirrored = {node.input[1] for node in model.graph.node if node.name in spoilt}
    for tensor in model.graph.initializer:
        if half and tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) == 4:
            values = onnx.numpy_helper.to_array(tensor).astype(np.float16).astype(np.float32)
            values = values[..., ::-1] if tensor.name in mirrored else values
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    # ONNX Runtime 1.19 quantizes FP16 inexactly, so give it float32.
    for position, node in reversed(list(enumerate(model.graph.node))):
        for index in (0, 1) if node.op_type == "QuantizeLinear" else ():
            source, node.input[index] = node.input[index], f"{node.name}/wide{index}"
            cast = onnx.helper.make_node("Cast", [source], [node.input[index]], to=1)
            model.graph.node.insert(position, cast)
    return model
