"""NVRTC and CUDA's driver over the simulated GPU. A kernel's own source runs, compiled as C++."""

import ctypes
import shutil
import subprocess
import tempfile
from enum import IntEnum
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from jedic.runtime.cuda.regions import ROW
from tests.doubles.gpu import Refused, Work

COMPILER = shutil.which("c++")

_BEFORE = b"""
#include <cmath>
#include <cstring>
#define __device__ static inline
#define __global__
static struct { int x, y, z; } blockIdx, blockDim, threadIdx;
static unsigned __float_as_uint(float x) { unsigned bits; std::memcpy(&bits, &x, 4); return bits; }
"""
_AFTER = b"""
extern "C" int row_size() { return sizeof(Row); }
extern "C" void launch(const int* size, const Row* rows, void* batch, const int* n) {
    blockDim = {size[3], size[4], size[5]};
    for (blockIdx.z = 0; blockIdx.z < size[2]; blockIdx.z++)
    for (blockIdx.y = 0; blockIdx.y < size[1]; blockIdx.y++)
    for (blockIdx.x = 0; blockIdx.x < size[0]; blockIdx.x++)
    for (threadIdx.y = 0; threadIdx.y < size[4]; threadIdx.y++)
    for (threadIdx.x = 0; threadIdx.x < size[3]; threadIdx.x++)
        fill_rows(rows, batch, n[0], n[1], n[2], n[3], n[4]);
}
"""
_Status = IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_LAUNCH_FAILED": 719})
_ITEM_BYTES = 4, 2, 1, 1


@lru_cache(maxsize=None)
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.so")
        command = [COMPILER, "-O2", "-shared", "-fPIC", "-x", "c++", "-", "-o", file]
        subprocess.run(command, input=_BEFORE + source + _AFTER, check=True)
        library = ctypes.PyDLL(str(file))  # it keeps the GIL, as its indices are globals
    assert library.row_size() == ROW.size
    return library


def make_nvrtc(edit=lambda source: source):
    """A program's machine code is its source."""

    def create(source, name, count, headers, names):
        if COMPILER is None:
            raise RuntimeError("Failed to dlopen libnvrtc.so.12")
        return 0, edit(source)

    def read(program, buffer):
        ctypes.memmove(buffer, program, len(program))
        return (0,)

    return _Module(
        nvrtcCreateProgram=create,
        nvrtcCompileProgram=lambda program, count, options: (0,),
        nvrtcGetCUBINSize=lambda program: (0, len(program)),
        nvrtcGetCUBIN=read,
        nvrtcDestroyProgram=lambda program: (0,),
    )


class _Module(SimpleNamespace):
    __hash__, __eq__ = object.__hash__, object.__eq__


class _Loaded:
    def __init__(self, source):
        self.library = _library(source)


def make_driver(gpu):
    def load(code):
        gpu.handles.add(module := _Loaded(code))
        return _Status(0), module

    def unload(module):
        gpu.handles.remove(module)
        return (_Status(0),)

    def launch(module, *arguments):
        *sizes, _, stream, ((table, batch, *numbers), _), _ = arguments
        width, height, channels, _, kind = numbers
        nbytes = sizes[2] * width * height * channels * _ITEM_BYTES[kind]
        with gpu.lock:
            try:
                read, rows = gpu.operand(table, sizes[2] * ROW.size, "the region kernel")
                written, target = gpu.operand(batch, nbytes, "the region kernel")

                def run():
                    arrays = np.int32(sizes), _resolved(gpu, rows), target, np.int32(numbers)
                    module.library.launch(*(ctypes.c_void_p(x.ctypes.data) for x in arrays))

                gpu.enqueue(stream, Work("region kernel", run, [read], [written], kernel=True))
            except Refused:
                return (_Status(719),)
        return (_Status(0),)

    return _Module(
        cuModuleLoadData=load,
        cuModuleGetFunction=lambda module, name: (_Status(0), module),
        cuModuleUnload=unload,
        cuLaunchKernel=launch,
    )


def _resolved(gpu, table):
    """Return the table with addresses of this process, once each frame is seen to be ready."""
    table = table.copy()
    for row in table.reshape(-1, ROW.size):
        fields = ROW.unpack(row)
        width, height, is_yuv = fields[9:12]
        gpu.counts["region"] += bool(fields[0])
        for channel in range(3 if fields[0] else 0):
            first, pitch, step = fields[channel:9:3]
            shift = int(bool(is_yuv and channel))
            reaches = ((height - 1) >> shift) * pitch, ((width - 1) >> shift) * step
            before = -sum(reach for reach in reaches if reach < 0)
            block, view = gpu.find(first - before, sum(map(abs, reaches)) + 1, "the region kernel")
            if block is None or block.kind == "pinned" or not block.alive:
                raise gpu.fault("the region kernel is given a frame that it cannot reach")
            if block.write is not None and not block.write.passed:
                gpu.fault("unordered access: the region kernel reads a frame before it is there")
            row[:24].view(np.uint64)[channel] = view.ctypes.data + before
    return table
