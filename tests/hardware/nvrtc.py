"""The arithmetic back end, as a real CUDA kernel. It needs a GPU and NVRTC, but no TensorRT."""

import ctypes
from functools import lru_cache

from jedic.runtime.cuda.api import bindings, open_cuda
from tests.runtime.chains import Arithmetic, DeviceSum

# The spin keeps the output unwritten for a while, so that a missing wait reads a stale value.
SOURCE = b"""
extern "C" __global__ void stage(const float* a, const float* b, float* out, int n, int spin) {
    long long start = clock64();
    while (clock64() - start < spin) {}
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = 2 * (a[i] + (b ? b[i] : 0)) + 1;
}
"""
_CYCLES = (300_000, 500_000, 20_000)  # by stage: a quick one follows a slow one


def checked(results):
    status, *values = results
    assert int(status) == 0, status
    return values[0] if values else None


def compile_kernel(capability):
    nvrtc = bindings("nvrtc")
    program = checked(nvrtc.nvrtcCreateProgram(SOURCE, b"stage.cu", 0, [], []))
    option = f"--gpu-architecture=sm_{capability.replace('.', '')}".encode()
    checked(nvrtc.nvrtcCompileProgram(program, 1, [option]))
    code = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, code))
    return code


@lru_cache(maxsize=None)
def kernel():
    cuda, driver = open_cuda(), bindings("driver")
    cuda.free(cuda.allocate(1))  # makes the context current, which the driver API needs
    module = checked(driver.cuModuleLoadData(compile_kernel(cuda.capability)))
    return checked(driver.cuModuleGetFunction(module, b"stage"))


class _RealSum(DeviceSum):
    def new_context(self, stream):
        driver, function = bindings("driver"), kernel()
        types = (*[ctypes.c_void_p] * 3, ctypes.c_int, ctypes.c_int)

        def enqueue(arrays):
            a, b = [*(arrays[name].address for name in self.inputs), 0][:2]
            out = arrays[self.output]
            values = (a, b, out.address, out.nbytes // 4, _CYCLES[self.index % 3])
            shape = (1, 1, 1, 32, 1, 1)
            checked(driver.cuLaunchKernel(function, *shape, 0, stream, (values, types), 0))

        return enqueue


class OnRealGpu(Arithmetic):
    program = _RealSum
