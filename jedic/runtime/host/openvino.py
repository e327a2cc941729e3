"""A `cpu` stage on OpenVINO, which runs Q/DQ nodes in real integers."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Iterator, MutableMapping, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.board.cpu import int8_sums_saturate
from jedic.bundle.manifest import Manifest, Stage
from jedic.errors import Unavailable, first_line
from jedic.files import utf8_path
from jedic.runtime.host.libraries import import_openvino
from jedic.runtime.programs import CpuLoader, HostProgram

_NARROWED = ("float64", "int64", "uint64", "uint32")  # it computes in float32 and int32


class OpenVinoLoader(CpuLoader):
    def check(self, manifest: Manifest) -> None:
        import_openvino()

    def load(self, plan: Path, stage: Stage, device: str, plugins: Sequence[Path]) -> HostProgram:
        return OpenVinoProgram(plan, stage, self.threads)


class OpenVinoProgram(HostProgram):
    """Works on the slots' own arrays. Raises Unavailable for a stage that it cannot run."""

    def __init__(self, file: Path, stage: Stage, threads: int) -> None:
        _check_stage(stage)
        openvino, streams = import_openvino(), stage.stream_devices().count("cpu")
        settings = {
            "INFERENCE_PRECISION_HINT": "f32",  # or it picks bfloat16 where the CPU has it
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",  # or it quantizes what a MatMul reads
            "NUM_STREAMS": str(streams),
            "INFERENCE_NUM_THREADS": str(streams * threads),
            "ENABLE_CPU_PINNING": "NO",  # other stages and the workers share the cores
        }
        core = _core()
        with _refusals(), utf8_path(file) as path:
            graph = core.read_model(path)
            kinds = {node.get_type_name() for node in graph.get_ops()}
            if stage.precision == "int8":
                _quantize_unsigned(graph, openvino)
            elif "FakeQuantize" in kinds:
                raise Unavailable("the model came quantized, and OpenVINO has its own rounding.")
            model = core.compile_model(graph, "CPU", settings)
        self.ranks = "TopK" in kinds  # as it calls an ArgMax, too
        self._tensor = openvino.Tensor
        self._idle: SimpleQueue[Any] = SimpleQueue()
        with _refusals():
            self._ports = [(t.name, model.input(t.name)) for t in stage.inputs]
            self._ports += [(t.name, model.output(t.name)) for t in stage.outputs]
            for _ in range(streams):
                self._idle.put(model.create_infer_request())

    def run(self, arrays: MutableMapping[str, Array]) -> None:
        request = self._idle.get()
        try:
            for name, port in self._ports:
                request.set_tensor(port, self._tensor(arrays[name], shared_memory=True))
            request.infer(share_outputs=True)
        except RuntimeError as error:
            raise Unavailable(f"OpenVINO failed: {_gist(error)}") from None
        finally:
            self._idle.put(request)

    def close(self) -> None:
        self._idle, self._ports = SimpleQueue(), []


def _core() -> Any:
    """Load its CPU plugin on a thread that then ends.

    The plugin gives that thread a stack for signals, and frees it later even if it is still in
    use. On the main thread, the next Ctrl-C would then crash the process.
    """
    core = import_openvino().Core()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(core.get_versions, "CPU").result()
    return core


def _quantize_unsigned(graph: Any, openvino: Any) -> None:
    """Hold quantized activations as UINT8 around 128, which gives the same values.

    Before:  x -> FakeQuantize to -128..127 -> INT8  -> float
    After:   x -> FakeQuantize to 0..255    -> UINT8 -> float -> Subtract 128

    OpenVINO makes the same change for its kernels, but gets it wrong at a Concat (2024.4, 2026.5).
    """
    new = (openvino if hasattr(openvino, "opset13") else openvino.runtime).opset13  # before 2025
    types = openvino.Type
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "Convert" or node.get_element_type() != types.i8:
            continue
        rounding = node.input_value(0).get_node()
        if rounding.get_type_name() != "FakeQuantize":
            continue
        x, low, high = rounding.input_values()[:3]
        if x.get_node().get_type_name() == "Constant":  # weights stay signed
            continue
        levels = new.fake_quantize(x, low, high, np.float32(0), np.float32(255), 256)
        parts = new.convert(levels, "u8"), new.constant(np.uint8(128))
        centred = new.subtract(*(new.convert(part, "f32") for part in parts))
        for reader in (target.get_node() for target in node.output(0).get_target_inputs()):
            if reader.get_type_name() == "Convert" and reader.get_element_type() == types.f32:
                reader.output(0).replace(centred.output(0))


def _check_stage(stage: Stage) -> None:
    if stage.precision == "int8" and int8_sums_saturate():
        raise Unavailable("this CPU has no VNNI instructions, so OpenVINO's INT8 would overflow.")
    for tensor in (*stage.inputs, *stage.outputs):
        if tensor.static_shape is None:
            raise Unavailable(f"the size of {tensor.name!r} depends on the data.")
    for tensor in stage.inputs:
        if tensor.dtype in _NARROWED:
            raise Unavailable(f"OpenVINO would narrow {tensor.name!r}, which is {tensor.dtype}.")


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:  # its exceptions share no base class
        raise Unavailable(f"OpenVINO refuses it: {_gist(error)}") from None


def _gist(error: Exception) -> str:
    """Its messages begin with a trail of source files, and end with a list of causes."""
    causes = [line[3:] for line in str(error).splitlines() if line.startswith("-- ")]
    return causes[0] if causes else str(error).strip().rpartition("\n")[2] or first_line(error)
