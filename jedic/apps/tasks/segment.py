"""Semantic segmentation."""

from __future__ import annotations

from typing import Literal, Sequence

import numpy as np

from jedic.apps.results import Mask
from jedic.apps.tasks.application import Application, BatchOutputs
from jedic.apps.tasks.detector import logit
from jedic.apps.tasks.embedded import CLASS_MAP
from jedic.apps.tasks.evidence import Signature, Tensors, are_scores
from jedic.apps.tasks.graph_form import Nodes, Tail
from jedic.apps.tasks.planes import best_planes, enlarge_classes
from jedic.apps.tasks.preprocessing import Letterbox
from jedic.apps.tasks.task import ClassMap, Reading
from jedic.arrays import Array

_Axis = Literal["first", "last"]
_AXES: dict[_Axis, int] = {"first": 1, "last": 3}
_ROUNDED_CELLS = 2  # by which a grid's sides may miss the input's proportions


def segment(model: Signature) -> list[Reading]:
    shape = model.shapes[0]
    if len(shape) not in (3, 4) or 0 in shape:
        raise model.mismatch("a first output of batch x classes x height x width")
    is_evident = model.evidence.task == "semantic"
    return [Reading(ClassMap(class_axis=axis), {}, is_evident) for axis in _class_axes(model)]


def _class_axes(model: Signature) -> list[_Axis]:
    """Go by the graph, then by the grid that has the input's proportions, then by the names."""
    shape, layout = model.shapes[0], model.layout
    assert layout is not None
    axes: list[_Axis] = ["last", "first"] if layout.channels_last else ["first", "last"]
    if len(shape) == 3:
        return axes[:1]

    def misfit(axis: _Axis) -> float:
        rows, columns = np.delete(shape, [0, _AXES[axis]])
        spare = abs(rows * layout.width - columns * layout.height)
        return float(spare / max(layout.width, layout.height))

    channels = model.evidence.channel_axes.get(model.outputs[0].name)
    named = model.evidence.classes or (model.configuration and model.configuration.classes)
    for fitting in (
        [axis for axis in axes if _AXES[axis] == channels],
        [axis for axis in axes if shape[_AXES[axis]] == 1],
        [axis for axis in axes if misfit(axis) == 0],
        [axis for axis in axes if misfit(axis) <= _ROUNDED_CELLS],
        [axis for axis in axes if shape[_AXES[axis]] == named],
    ):
        if len(fitting) == 1:
            return fitting
    return axes


class Segment(Application):
    """A score for each class and pixel, one foreground score for each pixel, or whole classes."""

    kind = "segmentation"
    decoder: ClassMap

    def setup(self) -> None:
        self.require("foreground", 0, 1)
        level, shape = self.decoder.foreground, self.model.shapes[0]
        self._level = logit(level) if self.decoder.sigmoid else level  # of the foreground
        self._output, self._axis = self.model.outputs[0].name, _AXES[self.decoder.class_axis]
        self._is_classes = np.dtype(self.model.outputs[0].dtype).kind != "f"
        planes = 1 if len(shape) == 3 else shape[self._axis]
        self._is_foreground = planes == 1 and not self._is_classes
        self._has_classes = self._is_classes and planes == 1  # the model has chosen them
        self.enlarges_logits = self.decoder.enlarge == "logits" and not self._has_classes
        if not self._is_classes:
            self.classes = max(planes, 2)

    def postprocess(self, placement: Letterbox, outputs: Tensors) -> Mask:
        return self._mask(placement, BatchOutputs.of_row(outputs), 0)

    def postprocess_batch(
        self, placements: Sequence[Letterbox], outputs: BatchOutputs
    ) -> list[Mask]:
        return [self._mask(placement, outputs, row) for row, placement in enumerate(placements)]

    def _mask(self, placement: Letterbox, outputs: BatchOutputs, row: int) -> Mask:
        own: Tensors | None = outputs.row(row)
        if self.task.embedding is not None and self._has_tail:
            # Its classes are for the input's pixels, so an image of another size needs the logits.
            is_enlarged = placement[:2] != placement[4:]
            own = outputs.spare_row(row, self.task.embedding.spare if is_enlarged else ())
        if own is None:
            return Mask(enlarge_classes(outputs.row(row)[CLASS_MAP][0], placement, self.layout))
        self._watch(own)
        scores = own[self._output]
        planes = scores[:1] if scores.ndim == 3 else np.moveaxis(scores, self._axis, 1)[0]
        if self._is_foreground:
            planes = np.concatenate([np.full_like(planes, self._level, np.float32), planes])
        if self.enlarges_logits:
            return Mask(best_planes(planes, placement, self.layout))
        classes: Array = planes[0] if self._has_classes else planes.argmax(axis=0)
        return Mask(enlarge_classes(classes, placement, self.layout))

    def tail(self, new: Nodes, top_k: int | None) -> Tail | None:
        scores = new.output(self._output)
        if not (count := self.classes or new.chosen_among(scores)):
            return None
        axis, grid = self._axis, [*scores.shape[1:]]
        if len(grid) == 2 or grid.pop(axis - 1) == 1:
            scores, axis = new.reshaped(scores, 1, *grid), 1
        size = [self.layout.height, self.layout.width]
        if self.enlarges_logits and grid != size:
            scores = scores if axis == 1 else new.op("Transpose", scores, perm=[0, 3, 1, 2])
            sizes = [*scores.shape[:2], *size]
            scores, axis, grid = new.op("Resize", scores, None, None, sizes, mode="linear"), 1, size
        if scores.shape[axis] > 1:
            classes = new.op("ArgMax", scores, axis=axis, keepdims=0)
        else:
            classes = new.reshaped(scores, *grid)
            classes = new.op("Greater", classes, float(self._level)) if self.classes else classes
        classes = new.op("Cast", classes, to=np.uint8 if count <= 256 else np.int32)
        return Tail({CLASS_MAP: classes}, loses_detail=self.enlarges_logits)

    def _fault(self, outputs: Tensors) -> str | None:
        if not self._is_foreground:
            return None
        if not self.decoder.sigmoid and not are_scores(outputs[self._output]):
            return "the foreground's scores lie outside 0 to 1. Try --app-option sigmoid=true."
        if self.decoder.sigmoid and self.model.ends_in(0):
            return "the model has applied its sigmoid already. Try --app-option sigmoid=false."
        return None
