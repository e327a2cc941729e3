"""The arithmetic back end, as kernels on the simulated GPU."""

import numpy as np

from tests.doubles.gpu import Resource, Work
from tests.runtime.chains import Arithmetic, DeviceSum


class _SimulatedSum(DeviceSum):
    def new_context(self, stream):
        gpu, activations = OnSimulatedGpu.gpu, Resource("an execution context")
        name = f"stage {self.index}"

        def enqueue(arrays):
            with gpu.lock:
                used = [arrays[each] for each in (*self.inputs, self.output)]
                blocks, views = zip(*(gpu.operand(x.address, x.nbytes, name) for x in used))
                *inputs, output = (view.view(np.float32) for view in views)

                def run():
                    output[:] = 2 * sum(inputs) + 1

                work = Work(name, run, blocks[:-1], [blocks[-1], activations], kernel=True)
                gpu.enqueue(stream, work)

        return enqueue


class OnSimulatedGpu(Arithmetic):
    gpu, program = None, _SimulatedSum
