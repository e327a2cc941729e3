"""The installed TensorRT. Everything that differs between its versions is decided here.

                         8.5   8.6   10    11    RTX
    types come from      the builder's flags     the graph alone
    auxiliary streams    no    yes   yes   yes   yes
    build progress       no    no    yes   yes   yes
    timing cache         yes   yes   yes   yes   ignored
    allocation strategy  no    no    yes   yes   yes
    INT64 edges          no    no    yes   yes   yes
    CHW16 and CHW32      yes   yes   yes   yes   no

Enum numbers move between versions, so members are always looked up by name.
"""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, Sequence

from jedic.board.jetson import find_board
from jedic.errors import InputError, JedicError, Unavailable, first_line
from jedic.runtime.cuda.api import prepare_environment
from jedic.runtime.tensorrt.log import Log, first_error

TENSORRT, RTX = "tensorrt", "tensorrt_rtx"

# TensorRT's own `nptype` fails under NumPy 1.24 in version 8.5.
_TYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}


class Library:
    def __init__(self, trt: Any, rtx: bool) -> None:
        self.trt, self._rtx = trt, rtx
        self.title = "TensorRT-RTX" if rtx else "TensorRT"
        self.version = tuple(int(part) for part in re.findall(r"\d+", trt.__version__))
        if not rtx and self.version < (8, 5):
            raise Unavailable(
                f"TensorRT {trt.__version__} is older than 8.5, the first that jedic can drive.",
                "Upgrade to JetPack 5.1 or later.",
            )
        self._level = (11,) if rtx else self.version
        self.strongly_typed = self._level >= (11,)
        self.has_aux_streams = self._level >= (8, 6)
        self.has_progress = self._level >= (10,)
        self.has_timing_cache = self.has_vector_formats = not rtx
        # TensorRT keeps the first logger that it meets for the life of the process.
        self.log = Log(trt)
        trt.init_libnvinfer_plugins(self.log.logger, "")
        self._plugins: dict[Path, ctypes.CDLL] = {}

    def check_gpu(self, capability: str) -> None:
        """TensorRT-RTX serves only the GPUs that it lists: no Jetson, and no H100."""
        if self._rtx and not hasattr(
            self.trt.ComputeCapability, f"SM{capability.replace('.', '')}"
        ):
            raise Unavailable(
                f"TensorRT-RTX does not support this GPU (SM {capability}).",
                "Install TensorRT itself, and compile for this machine: leave out --target.",
            )

    def network_flags(self) -> int:
        if self._level >= (10,):
            return 0
        return 1 << int(self.trt.NetworkDefinitionCreationFlag.EXPLICIT_BATCH)

    def refused_node(self, error: Any, nodes: Sequence[str]) -> str | None:
        """Return the name of the node that a parser error is about."""
        if self._level >= (10,):  # the index of a node inside an If or Loop counts from its body
            return name if (name := error.node_name()) in nodes else None
        return nodes[error.node()] if 0 <= error.node() < len(nodes) else None

    def plan_type(self, dtype: str) -> str:
        """Return the type that the parser gives to an input or output of this type."""
        narrowed = (
            {"float64": "float32"}
            if self._level >= (10,)
            else {"float64": "float32", "int64": "int32"}
        )
        return narrowed.get(dtype, dtype)

    def numpy_type(self, dtype: Any) -> str:
        if dtype.name not in _TYPES:
            raise JedicError(f"jedic cannot pass {dtype.name} tensors to or from a stage.")
        return _TYPES[dtype.name]

    def tensorrt_type(self, dtype: str) -> Any:
        return getattr(self.trt.DataType, next(k for k, v in _TYPES.items() if v == dtype))

    def new_runtime(self) -> Any:
        return self._start(self.trt.Runtime)

    def new_builder(self) -> Any:
        return self._start(self.trt.Builder)

    def activation_bytes(self, engine: Any) -> int:
        new = self._level >= (10, 3)
        return int(engine.device_memory_size_v2 if new else engine.device_memory_size)

    def bare_context(self, engine: Any) -> Any:
        """Return an execution context that has no memory for its activations yet, or None."""
        if self._level >= (10, 3):
            strategy = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
            return engine.create_execution_context(strategy)
        return engine.create_execution_context_without_device_memory()

    def give_memory(self, context: Any, address: int, nbytes: int) -> None:
        if self._level >= (10, 3):
            context.set_device_memory(address, nbytes)
        else:
            context.device_memory = address

    def dla_cores(self) -> int:
        return int(self.new_runtime().num_DLA_cores)

    def load_plugins(self, paths: Sequence[Path]) -> None:
        for path in paths:
            if path in self._plugins:
                continue
            try:
                library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)  # most register themselves
            except OSError as error:
                raise InputError(
                    f"cannot load the plugin library {path}: {first_line(error)}",
                    f"Build it for this machine and {self.title} {self.trt.__version__}.",
                ) from None
            if self._level >= (8, 6) and hasattr(library, "setLoggerFinder"):
                self.trt.get_plugin_registry().load_library(str(path))
            self._plugins[path] = library

    def _start(self, kind: Any) -> Any:
        # A TypeError is how the bindings report a constructor that gave null.
        with self.log.listening() as lines, suppress(TypeError):
            return kind(self.log.logger)
        # 8.5 logs no error when CUDA does not start: its last warning says so.
        warnings = [line.text for line in lines if line.severity == "WARNING"]
        only_warned = warnings and not any(line.is_error for line in lines)
        reason = warnings[-1] if only_warned else first_error(lines)
        raise Unavailable(f"{self.title} cannot start: {reason}", "Check it with: jedic doctor")


def open_library(module: str) -> Library:
    """Return TensorRT or TensorRT-RTX, or raise Unavailable with the command that installs it."""
    prepare_environment()
    try:
        return _open(import_module(module), module == RTX)
    except (ImportError, OSError) as error:
        title = "TensorRT-RTX" if module == RTX else "TensorRT"
        absent = isinstance(error, ModuleNotFoundError) and error.name == module
        state = "is not installed" if absent else f"cannot be imported ({first_line(error)})"
        raise Unavailable(f"{title} {state}.", *_how_to_install(module, str(error))) from None


@lru_cache(maxsize=None)
def _open(trt: Any, rtx: bool) -> Library:
    return Library(trt, rtx)


def _how_to_install(module: str, error: str) -> list[str]:
    if "libnvdla_compiler" in error:  # TensorRT links to it even on modules that have no DLA
        return ["Install that library with: sudo apt install nvidia-l4t-dla-compiler"]
    if module == RTX or find_board() is None:
        return [f"Install it with: pip install {module.replace('_', '-')}"]
    return [
        "Install JetPack's with: sudo apt install python3-libnvinfer",
        "A virtual environment sees it only if made with: python3 -m venv --system-site-packages",
    ]
