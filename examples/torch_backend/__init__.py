"""A back end that runs `gpu` stages on PyTorch: the worked example of a back-end plug-in.

    pip install ./examples/torch_backend
    jedic compile zoo:yolov4 --target gpu --backend torch

`translating` builds a plan, `network` runs one, and `backend` joins them to jedic. `torch-cpu`
runs the same plans without a GPU, and is what the tests run. The CUDA half has met only a test
double.
"""

from .backend import Torch, TorchOnCpu

__all__ = ["Torch", "TorchOnCpu"]
