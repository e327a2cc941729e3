"""ONNX Runtime on the CPU: `cpu` stages, reference runs and the compiler's own checks."""

from __future__ import annotations

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Mapping, MutableMapping, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.errors import JedicError, first_line
from jedic.files import utf8_path
from jedic.runtime.host.libraries import FATAL_ONLY, import_onnxruntime

_PROVIDERS = ["CPUExecutionProvider"]
_TIMED = "_kernel_time"  # ends the name of a kernel's event in a profile
# In 1.19, JetPack 5's release, it changes the mean of a Pad and an AveragePool.
_FAULTY_OPTIMIZERS = ["Pad_Fusion"]


class CannotLoad(JedicError):
    """ONNX Runtime refuses a graph, most often for an operator that it lacks."""


class Session:
    """A loaded model. Several threads may run it at once.

    With `simulate`, Q/DQ nodes only round, and what lies between them is computed in float.
    Otherwise ONNX Runtime swaps in integer kernels of its own, which TensorRT's do not resemble.
    Without `keep_memory`, a run gives back what it allocated. With `profile`, a folder, each
    kernel is timed.
    """

    def __init__(
        self,
        model: Path | bytes,
        *,
        threads: int = 0,
        optimize: bool = True,
        simulate: bool = False,
        keep_memory: bool = True,
        plugins: Sequence[str] = (),
        profile: Path | None = None,
    ) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.log_severity_level = FATAL_ONLY
        options.intra_op_num_threads = threads
        # Idle threads that spin take cores from the other stages and from pre-processing.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_quant_qdq", str(int(simulate)))
        options.enable_cpu_mem_arena = keep_memory
        if profile is not None:
            options.enable_profiling, options.profile_file_prefix = True, str(profile / "kernels")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            for library in plugins:
                options.register_custom_ops_library(library)
            with nullcontext(model) if isinstance(model, bytes) else utf8_path(model) as source:
                self._session = onnxruntime.InferenceSession(
                    source, options, _PROVIDERS, disabled_optimizers=_FAULTY_OPTIMIZERS
                )
        except Exception as error:  # its exceptions share no base class
            raise CannotLoad(f"ONNX Runtime cannot load the graph: {first_line(error)}") from None
        self._bindings: dict[tuple[int, ...], tuple[Any, list[Array]]] = {}  # by the outputs' ids
        self._inputs = [tensor.name for tensor in self._session.get_inputs()]
        self._outputs = [tensor.name for tensor in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Return new arrays for all outputs."""
        feed = {name: inputs[name] for name in self._inputs if name in inputs}
        try:
            return dict(zip(self._outputs, self._session.run(None, feed)))
        except Exception as error:
            raise JedicError(f"ONNX Runtime failed: {first_line(error)}") from None

    def end_profile(self) -> list[tuple[str, str, float]]:
        """Return the name, the operator and the ms of each kernel of each run so far."""
        text = Path(self._session.end_profiling()).read_text(encoding="utf-8", errors="replace")
        return [
            (event["name"][: -len(_TIMED)], event["args"]["op_name"], event["dur"] / 1e3)
            for event in json.loads(text, strict=False)
            if event["name"].endswith(_TIMED)
        ]

    def run_into(self, arrays: MutableMapping[str, Array]) -> None:
        """Read the inputs from `arrays`, and write each output into its array there.

        An output that has no array, since its size depends on the data, is added.
        """
        if any(name not in arrays for name in self._outputs):
            for name, result in self.run(arrays).items():
                np.copyto(arrays.setdefault(name, result), result)
            return
        # A slot's outputs come again and again. So do its inputs, unless the data sizes them.
        slot = tuple(id(arrays[name]) for name in self._outputs)
        own = [arrays[name] for name in (*self._inputs, *self._outputs)]
        binding, bound = self._bindings.get(slot, (None, []))
        if [*map(id, own)] != [*map(id, bound)]:
            binding = self._bind(arrays)
            self._bindings[slot] = binding, own
        try:
            self._session.run_with_iobinding(binding)
        except Exception as error:
            raise JedicError(f"ONNX Runtime failed: {first_line(error)}") from None

    def _bind(self, arrays: Mapping[str, Array]) -> Any:
        binding = self._session.io_binding()
        for names, bind in (
            (self._inputs, binding.bind_input),
            (self._outputs, binding.bind_output),
        ):
            for name in names:
                array = arrays[name]
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return binding
