"""TensorRT over the simulated GPU. ONNX Runtime does the arithmetic.

A call fails as the real one does: it gives None or False, and a line goes to the logger.
"""

import inspect
import threading
from collections import Counter
from enum import Enum
from types import ModuleType

from tests.doubles.tensorrt import builder, network, runtime
from tests.doubles.tensorrt.binding import offered, specialise


class _Member(Enum):
    """Like the bindings' enums, it converts to an int but is none."""

    def __int__(self):
        return self.value


class Controls:
    """What a test can set, and what it can see afterwards."""

    def __init__(self, gpu, version, dla_cores, rtx):
        self.gpu, self.dla_cores, self.rtx = gpu, dla_cores, rtx
        self.version = (11, 4) if rtx else tuple(map(int, version.split(".")))
        self.unparsed = {"Det"}  # operators
        self.off_the_dla = set()  # nodes that fall back, beyond the usual operators
        self.breaking = set()  # nodes whose build fails: on the DLA, or in a plan for the GPU
        self.names_the_node = True  # when a build for the GPU breaks
        self.no_int8_kernel = set()  # nodes, on the GPU
        self.refused = set()  # builder flags, and formats at the edges of a DLA plan
        self.has_driver = True
        self.out_of_memory = False
        self.xavier = False
        self.capturable = True
        self.attempts = 0  # to build, failed ones included
        self.queueing_on_dla = threading.Lock()
        self.queueing_seconds = 0
        self.builds = []  # the header of each plan
        self.timed = 0  # kernels that were not in the timing cache
        self.runs = Counter()  # by device


def enums(version):
    old, strong = version < (10,), version >= (11,)
    flags = {"GPU_FALLBACK": 3, "TF32": 6 + old, "SPARSE_WEIGHTS": 7 + old, "DIRECT_IO": 11 + old}
    if not strong:
        flags.update(FP16=0, INT8=1, PREFER_PRECISION_CONSTRAINTS=10 + old)
    types = {"FLOAT": 0, "HALF": 1, "INT8": 2, "INT32": 3, "BOOL": 4, "UINT8": 5}
    return {
        **({} if old else {"ExecutionContextAllocationStrategy": {"STATIC": 0, "USER_MANAGED": 2}}),
        "BuilderFlag": flags,
        "DataType": types if old else {**types, "INT64": 8},
        "DeviceType": {"GPU": 0, "DLA": 1},
        "LayerInformationFormat": {"ONELINE": 0, "JSON": 1},
        "LayerType": {"CONVOLUTION": 0, "CONSTANT": 19, "DEQUANTIZE": 34 if old else 33},
        "MemoryPoolType": {"WORKSPACE": 0, "DLA_MANAGED_SRAM": 1},
        "NetworkDefinitionCreationFlag": {"STRONGLY_TYPED" if strong else "EXPLICIT_BATCH": 0},
        "ProfilingVerbosity": {"LAYER_NAMES_ONLY": 0, "DETAILED": 2},
        "TensorFormat": {"LINEAR": 0, "CHW4": 3, "CHW16": 4, "CHW32": 5, "DLA_HWC4": 10},
        "TensorIOMode": {"INPUT": 1, "OUTPUT": 2},
    }


def make_tensorrt(gpu, version, dla_cores=0, rtx=False):
    """Return the module, and the controls behind it."""
    controls = Controls(gpu, version, dla_cores, rtx)
    trt = ModuleType("tensorrt_rtx" if rtx else "tensorrt")
    trt.__version__, trt._controls = version, controls
    trt._Severity = _Member("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE"])
    for name, members in enums(controls.version).items():
        setattr(trt, name, _Member(name, members))
    if rtx:
        trt.ComputeCapability = _Member("ComputeCapability", {"SM75": 75, "SM86": 86})
    for module in (builder, network, runtime):
        for name, cls in inspect.getmembers(module, inspect.isclass):
            if cls.__module__ == module.__name__ and offered(cls, controls.version):
                setattr(trt, name, specialise(cls, trt, controls.version))

    def init_libnvinfer_plugins(logger, namespace):
        trt._log = lambda severity, text: logger.log(trt._Severity[severity], text)
        return True

    trt.init_libnvinfer_plugins = init_libnvinfer_plugins
    return trt, controls
