"""Compile a kernel's CUDA C with NVRTC, which every JetPack has, and launch it."""

from __future__ import annotations

import ctypes
import signal
from concurrent.futures import Future
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import Any, Sequence

from jedic.errors import Unavailable, first_line
from jedic.runtime.cuda.api import LEGACY_STREAM, Cuda, CudaError, bindings
from jedic.runtime.futures import attempt, settle
from jedic.runtime.workers import Worker

_HINT = "On a Jetson it comes with JetPack. Elsewhere: pip install nvidia-cuda-nvrtc"


class Kernel:
    """A function of a source file. Raises Unavailable if it cannot be compiled or loaded."""

    def __init__(self, cuda: Cuda, source: Path, name: str) -> None:
        self._cuda, self._driver = cuda, bindings("driver")
        code = compile_source(bindings("nvrtc"), source, cuda.capability)
        cuda.synchronize(LEGACY_STREAM)  # it makes the context current, as the driver needs
        try:
            self._module = self._call("cuModuleLoadData", code)
        except CudaError as error:
            raise Unavailable(error.message, "Match NVRTC's version to the driver's.") from None
        self._function = self._call("cuModuleGetFunction", self._module, name.encode())

    def launch(
        self,
        grid: Sequence[int],
        block: Sequence[int],
        stream: Any,
        addresses: Sequence[int],
        numbers: Sequence[int],
    ) -> None:
        """Queue it. Its parameters are the pointers, and then the ints."""
        types = (ctypes.c_void_p,) * len(addresses) + (ctypes.c_int,) * len(numbers)
        arguments = (*addresses, *numbers), types
        self._call("cuLaunchKernel", self._function, *grid, *block, 0, int(stream), arguments, 0)

    def close(self) -> None:
        self._cuda.attach_thread()
        self._driver.cuModuleUnload(self._module)  # after a device fault, it only repeats that

    def _call(self, function: str, *arguments: Any) -> Any:
        self._cuda.attach_thread()
        status, *results = getattr(self._driver, function)(*arguments)
        if int(status):
            hint = "Check the machine with: jedic doctor"
            raise CudaError(f"CUDA reports {status.name} in {function}.", hint)
        return results[0] if results else None


@lru_cache(maxsize=8)
def compile_source(nvrtc: ModuleType, source: Path, capability: str) -> bytes:
    """Return machine code for a compute capability, such as "8.7"."""
    # Before 12.6.2, NVRTC leaves its thread in the C locale, where Python reads files as ASCII.
    code: Future[bytes] = Future()
    thread = Worker("nvrtc", lambda: settle(code, attempt(_compile, nvrtc, source, capability)))
    try:
        thread.start()
        thread.join()
        return code.result()
    finally:
        # NVRTC 11 puts these handlers back so that waits resume, and Ctrl-C would go unheard.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.siginterrupt(number, True)


def _compile(nvrtc: ModuleType, source: Path, capability: str) -> bytes:
    try:
        status, program = nvrtc.nvrtcCreateProgram(
            source.read_bytes(), source.name.encode(), 0, [], []
        )
    except Exception as error:  # the library is loaded only now, and each release raises its own
        raise Unavailable(f"NVRTC cannot be loaded: {first_line(error)}", _HINT) from None
    try:
        option = f"--gpu-architecture=sm_{capability.replace('.', '')}".encode()
        if int(status) or int(nvrtc.nvrtcCompileProgram(program, 1, [option])[0]):
            log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program)
            reason = log.decode(errors="replace").strip("\0").partition("\n")[0]
            raise Unavailable(f"NVRTC cannot compile {source.name}: {reason}", _HINT)
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(get_size: Any, get: Any, program: Any) -> bytes:
    get(program, buffer := bytes(get_size(program)[1] or 0))  # the bindings write into it
    return buffer
