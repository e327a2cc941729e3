"""The schema of manifest.json. A new field needs a default, so that older bundles still open."""

from __future__ import annotations

import hashlib
import json
import math
from pathlib import Path
from typing import Any, Dict, List, Literal, Optional, Tuple

import msgspec
import numpy as np
from numpy.typing import NDArray
from typing_extensions import Annotated

from jedic import __version__, limits
from jedic.bundle.plans import Plan
from jedic.bundle.report import Provenance, Report
from jedic.mapping import Assignment, StageOptions, kind_of

FORMAT = 1
MANIFEST, RECIPE = "manifest.json", "recipe.yaml"
TASK = "application"  # its key in the metadata, which `apps.tasks.storing` reads and writes

Device = Literal["gpu", "cpu", "dla0", "dla1"]
ElementType = Literal[
    "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "uint8", "uint16", "uint32", "uint64", "bool",
]  # fmt: skip
Size = Annotated[int, msgspec.Meta(ge=0)]
Workers = Annotated[int, msgspec.Meta(ge=1, le=limits.WORKERS)]


class TensorSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    dtype: ElementType
    shape: Optional[Tuple[Optional[Size], ...]]  # None wherever the data decides
    batch_axis: Optional[Size] = 0  # of the model's inputs and outputs; see `axis_of`
    merged: Tuple[Size, Size] = (1, 1)  # that axis is so many x the batch x so many

    def __post_init__(self) -> None:
        if math.prod(self.static_shape or ()) > limits.TENSOR_ELEMENTS:
            raise ValueError(f"tensor {self.name!r} is too large")

    @property
    def static_shape(self) -> Optional[Tuple[int, ...]]:
        if self.shape is None or None in self.shape:
            return None
        return tuple(size for size in self.shape if size is not None)

    def axis_of(self, batch: int) -> Optional[int]:
        """Return the axis that holds the frames. A tensor without it is the whole batch's."""
        axis, shape, (outer, inner) = self.batch_axis, self.shape or (), self.merged
        is_there = axis is not None and axis < len(shape) and shape[axis] == outer * batch * inner
        return axis if is_there else None

    @property
    def nbytes(self) -> int:
        """The size as the stage graphs type it, or 0 when that depends on the data."""
        shape = self.static_shape
        return 0 if shape is None else math.prod(shape) * np.dtype(self.dtype).itemsize


class Stage(StageOptions, kw_only=True):
    devices: Annotated[List[Device], msgspec.Meta(min_length=1)]
    layers: Tuple[int, int]  # first and last
    macs: int
    inputs: List[TensorSpec]
    outputs: List[TensorSpec]
    onnx: str  # the float graph; its metadata holds layer precisions and INT8 ranges
    reference: Optional[str] = None  # what ONNX Runtime runs, where that is not `onnx`
    int8_macs: int = 0
    loadables: int = 0  # predicted, on each of its DLA cores
    estimated_ms: Optional[float] = None
    plans: Dict[str, Plan] = msgspec.field(default_factory=dict)  # by "gpu" or "dla"

    @property
    def assignment(self) -> Assignment:
        return Assignment(tuple(self.devices), **self.options())

    @property
    def cpu_graph(self) -> str:
        """The file that runs on the CPU, whether as a cpu stage or as the reference."""
        return self.reference or self.onnx

    def stream_devices(self) -> List[Device]:
        """Return each stream's device. Every device gets the same number, and at least one."""
        return self.devices * self.assignment.streams_per_turn


def plan_kinds(stage: Stage) -> List[str]:
    """Return the kinds of device for which a stage needs a plan. Both DLA cores load the same."""
    return sorted({kind_of(device) for device in stage.devices} - {"cpu"})


class SelfTest(msgspec.Struct, kw_only=True):
    file: str  # .npz of a reference run; array `str(i)` is the tensor `tensors[i]`
    tensors: List[str]  # the model's inputs and every stage's outputs
    # By stage: the error that rounding alone can explain, once that has been simulated.
    rounding: Optional[List[float]] = None
    selections: List[str] = []  # floats that a TopK or ArgMax picks, which rounding may reorder

    def read(self, folder: Path) -> Dict[str, NDArray[Any]]:
        with np.load(folder / self.file, allow_pickle=False) as arrays:
            return {name: arrays[str(index)] for index, name in enumerate(self.tensors)}


class Manifest(msgspec.Struct, kw_only=True):
    format: Annotated[int, msgspec.Meta(ge=1)] = FORMAT
    jedic: str = __version__
    model: str
    target: str
    backend: Optional[str] = None  # the plug-in for GPU and DLA stages, if not the usual one
    workspace: Optional[int] = None  # MiB
    batch: Annotated[int, msgspec.Meta(ge=1)]
    buffers: Optional[Annotated[int, msgspec.Meta(ge=1, le=limits.BUFFERS)]] = None
    pre_workers: Optional[Workers] = None
    post_workers: Optional[Workers] = None
    inputs: List[TensorSpec]
    outputs: List[TensorSpec]
    # With --frame-size, the one tensor that the resizing gives. Other images may enter there.
    resized: List[TensorSpec] = []
    stages: Annotated[List[Stage], msgspec.Meta(min_length=1, max_length=limits.STAGES)]
    # The type in which a tensor travels between GPU and DLA stages, where it is not its own.
    boundaries: Dict[str, Literal["float16", "int8"]] = {}
    metadata: Dict[str, Any] = {}  # the graph's: its application, and whether weights are seeded
    calibration_cache: Optional[str] = None  # every INT8 range, in TensorRT's format
    self_test: Optional[SelfTest] = None
    report: Report = msgspec.field(default_factory=Report)
    provenance: Optional[Provenance] = None
    profile: Optional[Dict[str, Any]] = None  # what --profile measured, to price changed stages
    plans_only: bool = False  # packed without the graphs that its plans stand for
    files: Dict[str, str] = {}  # SHA-256 by path

    def __post_init__(self) -> None:
        known = {tensor.name for tensor in self.inputs}
        for stage in self.stages:
            if unknown := [tensor.name for tensor in stage.inputs if tensor.name not in known]:
                raise ValueError(f"a stage reads {unknown[0]!r}, which no earlier stage writes")
            known.update(tensor.name for tensor in stage.outputs)
        unknown = [tensor.name for tensor in self.outputs if tensor.name not in known]
        if unknown and self.stages:  # the compiler starts with none; a file must have some
            raise ValueError(f"no stage writes the output {unknown[0]!r}")

    @property
    def seeded(self) -> bool:
        """Whether the weights are made up, and not trained."""
        return bool(self.metadata.get("seeded_weights"))

    @property
    def application_name(self) -> str:
        return str((self.metadata.get(TASK) or {}).get("name", "tensors"))

    @property
    def image_input(self) -> TensorSpec:
        """The tensor that holds images at the network's own size."""
        return (self.resized or self.inputs)[0]

    def first_reader(self, tensor: TensorSpec) -> int:
        """Return the first stage that reads a tensor, or 0."""
        reads = ([each.name for each in stage.inputs] for stage in self.stages)
        return next((index for index, names in enumerate(reads) if tensor.name in names), 0)

    def entries(self, *, resized: bool) -> List[TensorSpec]:
        """Return the tensors to fill: the inputs, or with `resized`, that in the first's place."""
        return [self.image_input, *self.inputs[1:]] if resized else self.inputs

    def named_files(self) -> List[str]:
        """Return the files that the stages and the self-test refer to."""
        names = [self.calibration_cache, self.self_test.file if self.self_test else None]
        for stage in self.stages:
            on_the_cpu = [stage.cpu_graph] * ("cpu" in stage.devices)
            names += on_the_cpu if self.plans_only else [stage.onnx, stage.reference]
            names += [plan.file for plan in stage.plans.values()]
        return [name for name in names if name is not None]


def checksum(fields: Dict[str, Any]) -> str:
    """Return the digest that guards a manifest's own text, whatever its layout."""
    guarded = {key: value for key, value in fields.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(guarded, sort_keys=True).encode()).hexdigest()


def encode(manifest: Manifest) -> bytes:
    fields = json.loads(msgspec.json.encode(manifest))
    return (json.dumps({**fields, "checksum": checksum(fields)}, indent=1) + "\n").encode()
