"""torch.cuda's streams and graphs, on CPU tensors and the simulated GPU.

A graph records PyTorch's operators and replays them on the same memory, so work that was left out
of a capture, or a stale address, gives wrong numbers. A replay is queued on jedic's stream like a
kernel, and the simulated GPU checks its order.
"""

import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.doubles.gpu import Work


def install(gpu, monkeypatch):
    local, blocks, move = threading.local(), {}, torch.Tensor.to

    class Stream:
        def __init__(self, handle):
            self.handle = handle

    class Graph(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            assert operator is not torch.ops.aten._local_scalar_dense.default, "it reads back"
            result = operator(*arguments, **keywords or {})
            self.calls.append((operator, arguments, keywords or {}, result))
            return result

        def replay(self):
            copies = [a[0] for op, a, _, _ in self.calls if op is torch.ops.aten.copy_.default]
            operands = tree_leaves([arguments for _, arguments, _, _ in self.calls])
            work = Work("torch graph", self.run, touched(operands), touched(copies), kernel=True)
            with gpu.lock:
                gpu.enqueue(local.stream.handle, work)

        def run(self):
            for operator, arguments, keywords, result in self.calls:
                fresh = operator(*arguments, **keywords)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh)):
                    old.copy_(new)

    def touched(values):
        addresses = {value.data_ptr() for value in values if isinstance(value, torch.Tensor)}
        return [blocks[address] for address in addresses & blocks.keys()]

    @contextmanager
    def on_stream(stream):
        local.stream = stream
        yield
        del local.stream

    @contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        gpu.counts["torch capture"] += 1
        with graph:
            yield

    def as_tensor(array, device):
        with gpu.lock:
            block, memory = gpu.operand(array.address, array.nbytes, "a PyTorch tensor")
        tensor = torch.from_numpy(memory.view(array.dtype).reshape(array.shape))
        blocks[tensor.data_ptr()] = block
        return tensor

    def to(tensor, where):
        return tensor if where == "cuda" else move(tensor, where)

    doubles = {
        "is_available": lambda: True,
        "ExternalStream": Stream,
        "CUDAGraph": Graph,
        "stream": on_stream,
        "graph": capture,
        "graph_pool_handle": object,
    }
    for name, double in doubles.items():
        monkeypatch.setattr(torch.cuda, name, double)
    monkeypatch.setattr(torch, "as_tensor", as_tensor)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
