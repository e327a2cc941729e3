"""What a model tells of itself: in its files, in its graph, and by the values that it gives."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Callable, Dict, List, Mapping, Optional, Sequence, Tuple

import msgspec
import numpy as np

from jedic.apps.tasks.class_names import exported_names
from jedic.apps.tasks.configuration import Configuration
from jedic.arrays import Array
from jedic.bundle.manifest import TensorSpec
from jedic.errors import InputError, listed
from jedic.runtime.frames import ImageShape

Tensors = Mapping[str, Array]

DETECTING = ("detect", "segment", "pose", "obb")  # of Ultralytics' tasks
INDEX = "index"  # values that were integers before a Cast

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_SLACK = 0.01  # for FP16 and INT8


class Evidence(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A bundle stores it, as its graph and metadata are not at hand when it runs."""

    # From the metadata:
    darknet: Dict[str, Any] = {}  # the cfg's heads and letter_box, and whether its tail was cut
    task: str = ""  # Ultralytics' name for what the model does
    classes: int = 0  # how many names it carries
    keypoints: Optional[Tuple[int, int]] = None  # an object's points, and the values of each
    is_final: bool = False  # its boxes need no NMS
    is_rtdetr: bool = False
    # From the graph, by output:
    rescales: int = 0  # it normalises its own input, and takes pixels from 0 to this
    ends_in: Dict[str, str] = {}  # "Sigmoid", "Softmax" or INDEX
    runs: Dict[str, List[Tuple[int, str]]] = {}  # the width and ending of each part that it joins
    channel_axes: Dict[str, int] = {}
    derived: List[str] = []  # that are worked out from the outputs before them alone
    taps: List[str] = []  # from which the model computes more than those
    weightless: List[str] = []  # that need no weights beyond those of the outputs before them
    unread: List[str] = []  # that were added to a model, and that its task leaves alone

    @classmethod
    def of_metadata(cls, metadata: Mapping[str, Any], properties: Mapping[str, str]) -> Evidence:
        """Read our importers' metadata, and the properties that an exporter left."""
        darknet, get = metadata.get("darknet"), properties.get
        shape = [*map(int, re.findall("[0-9]+", get("kpt_shape", "")))]
        model = f"{get('head')} {get('description', '').split(' trained ')[0]}"
        return cls(
            darknet=darknet if isinstance(darknet, dict) else {},
            task=get("task", ""),
            classes=len(exported_names(get("names", ""))),
            keypoints=(shape[0], shape[1]) if len(shape) == 2 else None,
            is_final=get("end2end") == "True" or "'nms': True" in get("args", ""),
            is_rtdetr=bool(re.search("rt-?detr", model.lower())),
        )


@dataclass(frozen=True)
class Signature:
    """A model from the outside. Only a compilation has its `configuration` and can `probe` it."""

    inputs: Sequence[TensorSpec]
    all_outputs: Sequence[TensorSpec]
    evidence: Evidence = field(default_factory=Evidence)
    configuration: Configuration | None = None
    probe: Callable[[], Tensors] = field(default=dict)  # its outputs for a generated image

    @cached_property
    def outputs(self) -> list[TensorSpec]:
        """Those that its task reads."""
        return [tensor for tensor in self.all_outputs if tensor.name not in self.evidence.unread]

    def without(self, unread: Sequence[str]) -> Signature:
        return replace(self, evidence=msgspec.structs.replace(self.evidence, unread=[*unread]))

    @property
    def layout(self) -> ImageShape | None:
        """The sizes of the first input, if it can hold an image."""
        return ImageShape.of(self.inputs[0].static_shape) if self.inputs else None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """Each output's shape, with 0 for a size that depends on the data."""
        return [tuple(size or 0 for size in tensor.shape or ()) for tensor in self.outputs]

    @property
    def shapes_by_name(self) -> dict[str, tuple[int, ...]]:
        return {tensor.name: shape for tensor, shape in zip(self.outputs, self.shapes)}

    @property
    def has_mask_planes(self) -> bool:
        """Tell whether a third and last output holds a plane for each row of the first."""
        return [(len(x), x[:2]) for x in self.shapes[2:]] == [(4, self.shapes[0][:2])]

    def ends_in(self, output: int) -> str:
        return self.evidence.ends_in.get(self.outputs[output].name, "")

    def runs(self, width: int) -> list[tuple[int, str]]:
        """Return the parts that the first output's columns were joined from, if they are known."""
        runs = self.evidence.runs.get(self.outputs[0].name, [])
        return runs if sum(size for size, _ in runs) == width else []

    def probed_rows(self, *, transposed: bool = False) -> Array | None:
        """Return the rows of the first output for a generated image, if they hold anything."""
        output = self.probe().get(self.outputs[0].name)
        if output is None or output.ndim not in (2, 3):
            return None
        table = output[0] if output.ndim == 3 else output
        rows: Array = (table.T if transposed else table).astype(np.float32)
        is_padding = ((np.abs(rows) <= 1e-6) | (rows == -1)).all(axis=1)
        rows = rows[np.isfinite(rows).all(axis=1) & ~is_padding]
        return rows if len(rows) else None

    def grid_strides(self, cells: int) -> tuple[int, ...]:
        """Return the usual strides whose grids have this many cells in all, or none."""
        if (layout := self.layout) is not None:
            for strides in _STRIDES:
                if sum((-layout.height // s) * (-layout.width // s) for s in strides) == cells:
                    return strides
        return ()

    def has_every_candidate(self, rows: int) -> bool:
        """Tell whether that is a row for each cell of the grids, or for three anchors in each."""
        return any(rows % n == 0 and self.grid_strides(rows // n) for n in (1, 3))

    def describe(self) -> str:
        inputs, outputs = (
            listed(f"{tensor.name} {list(tensor.shape or ())}" for tensor in tensors)
            for tensors in (self.inputs, self.all_outputs)
        )
        return f"This model takes {inputs}, and gives {outputs}."

    def mismatch(self, needs: str) -> InputError:
        """Return the error for an application that cannot serve it."""
        return InputError(
            f"this application needs {needs}.",
            self.describe(),
            "Choose another with --app, or --app tensors for none.",
        )


def are_scores(values: Array) -> bool:
    return not ((values < -_SLACK) | (values > 1 + _SLACK)).any()


def are_whole(values: Array) -> bool:
    return not (np.abs(values - values.round()) > 1e-6).any()


def are_corners(boxes: Array) -> bool:
    """A grid's centres and sizes never keep this order throughout."""
    return bool(np.mean((boxes[:, 2:4] > boxes[:, :2]).all(axis=1)) > 0.9)
