"""Turn stages into plans. A plug-in subclasses `Backend`; docs/runtime.md describes how.

Nothing here needs onnx or GraphSurgeon, so a plug-in can import it where only bundles run.
"""

from jedic.backends.backend import Backend, BuildFailed, Built, Job, NodesRefused
from jedic.errors import Unavailable
from jedic.runtime.cuda.memory import DeviceArray
from jedic.runtime.programs import CudaProgram, HostProgram

__all__ = [
    "Backend",
    "BuildFailed",
    "Built",
    "CudaProgram",
    "DeviceArray",
    "HostProgram",
    "Job",
    "NodesRefused",
    "Unavailable",
]
