"""Decode any detector whose outputs a `BoxTable` describes."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec
import numpy as np

from jedic.apps.pixels import Image
from jedic.apps.results import Detections
from jedic.apps.tasks.application import BatchOutputs, Signature, Tensors
from jedic.apps.tasks.detector import Detector, corners, sigmoid, softmax
from jedic.apps.tasks.faults import box_fault, score_fault
from jedic.apps.tasks.planes import paste_masks
from jedic.apps.tasks.preprocessing import Placement, Preprocessing
from jedic.apps.tasks.task import BoxTable, Part
from jedic.arrays import Array

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_SCORING = ("score", "objectness", "scores")  # the first that a table has bounds a row's scores


class Columns(NamedTuple):
    """Where a part lies."""

    output: str
    width: int  # of that output's rows
    span: slice
    shape: tuple[int, ...]  # of one row's values


class TableDetector(Detector):
    """A subclass is the table of one family of exports, as its `defaults`."""

    _described = (Preprocessing, BoxTable)

    def setup(self) -> None:
        super().setup()
        self.table = table = msgspec.convert(self.options, BoxTable)
        self.parts: dict[str, Columns] = {}
        self.prototypes: str | None = None  # the name of that output
        if len(table.parts) > len(self.model.outputs):
            raise self.mismatch(f"{len(table.parts)} outputs, of {table.columns}")
        for (name, shape), parts in zip(self.model.shapes_by_name.items(), table.parts):
            if [part.name for part in parts] == ["prototypes"]:
                self.prototypes = name
            elif parts:
                self._locate(name, shape, parts)
        if "box" not in self.parts or not {"scores", "score"} & self.parts.keys():
            raise self.mismatch(f"outputs of boxes and scores, and not {table.columns}")
        if len({self.rows(part) for part in self.parts if part != "count"} - {0}) > 1:
            raise self.mismatch(f"outputs with equally many rows of {table.columns}")
        if self.prototypes or "mask" in self.parts:
            self._planes_axis = self._find_planes()
        self.classes = self.model.facts.get("classes", 0)
        if "scores" in self.parts:  # after a softmax, the last stands for "no object"
            self.classes = self.parts["scores"].shape[0] - (table.activation == "softmax")
        if table.units == "cells":
            self.cells = self._grid_cells()
        self.constants = self.constant_inputs()

    def constant_inputs(self) -> dict[str, Any]:
        """Return the inputs that ask about the image. Boxes then come in the input's pixels."""
        size = self.layout.width, self.layout.height
        known = {"orig_target_sizes": size, "im_shape": size[::-1], "scale_factor": 1}
        return {
            tensor.name: known[tensor.name]
            for tensor in self.model.inputs[1:]
            if tensor.name in known and (tensor.shape or ())[-1:] == (2,)
        }

    def preprocess(self, image: Image, inputs: Tensors) -> Any:
        for name, value in self.constants.items():
            inputs[name][...] = value
        return super().preprocess(image, inputs)

    def decode(self, outputs: Tensors) -> Detections:
        """The `masks` are still weights: only the boxes that are kept are worth a mask."""
        parts, chosen = self._read(outputs, self.threshold)
        scores = self._scores({part: parts[part][chosen] for part in _SCORING if part in parts})
        if self.table.best_class or self.table.activation == "softmax":
            row = np.flatnonzero(scores.max(axis=1) > self.threshold)
            classes = scores[row].argmax(axis=1)
        else:
            row, classes = np.nonzero(scores > self.threshold)
        chosen = chosen[row]
        rows = {part: values[chosen].astype(np.float32) for part, values in parts.items()}
        if self.prototypes and "mask" not in rows:
            rows["mask"] = chosen[:, None] == np.arange(len(parts["box"]))
        return Detections(
            self._corners(rows["box"], chosen),
            scores[row, classes],
            rows["class"][:, 0] if "class" in rows else classes,
            masks=rows.get("mask"),
            keypoints=self._keypoints(rows["keypoints"], chosen) if "keypoints" in rows else None,
            angles=rows["angle"][:, 0] if "angle" in rows else None,
        )

    def _completed(
        self, found: Detections, placement: Placement, outputs: BatchOutputs, row: int
    ) -> Detections:
        if self.prototypes is None:
            return found
        planes = np.moveaxis(outputs.row(row)[self.prototypes], self._planes_axis, 1)[0]
        return found.with_masks(paste_masks(found, planes, placement, self.layout))

    def _fault(self, outputs: Tensors) -> str | None:
        parts, chosen = self._read(outputs, -np.inf)
        rows = {part: values[chosen].astype(np.float32) for part, values in parts.items()}
        scores = self._scores(rows).max(axis=1)
        used = scores > 0  # the other rows are padding
        boxes = self._corners(rows["box"][used], chosen[used])
        return score_fault(self.table, rows) or box_fault(
            self.table, boxes, scores[used], max(self.layout.width, self.layout.height)
        )

    def _locate(self, output: str, shape: tuple[int, ...], parts: list[Part]) -> None:
        fixed, names = sum(part.width for part in parts), [part.name for part in parts]
        width = 1 if fixed == 1 == len(parts) else (0, 0, *shape)[-1 - self.table.transposed]
        spare = width - fixed
        is_filled = spare > (self.table.activation == "softmax") if "scores" in names else not spare
        if not is_filled or "prototypes" in names:
            raise self.mismatch(f"outputs whose columns are {self.table.columns}")
        start = 0
        for part in parts:
            sizes, end = part.shape if part.width else (spare,), start + (part.width or spare)
            if part.name in self.parts:
                raise self.mismatch(f"columns that name {part.name} only once")
            if part.name != "skip":
                self.parts[part.name] = Columns(output, width, slice(start, end), sizes)
            start = end

    def rows(self, part: str) -> int:
        """Return how many rows a batch has, or 0 if the data decides."""
        output, width, *_ = self.parts[part]
        return int(np.prod(self.model.shapes_by_name[output])) // width

    def _find_planes(self) -> int:
        shape = self.model.shapes_by_name.get(self.prototypes or "", ())
        for axis in (1, 3) if len(shape) == 4 else ():
            rows = self.rows("box") // (shape[0] or 1)
            if shape[axis] == (self.parts["mask"].shape[0] if "mask" in self.parts else rows):
                return axis
        raise self.mismatch("an output of prototypes, with a plane for each mask column")

    def _read(self, outputs: Tensors, floor: float) -> tuple[dict[str, Array], Array]:
        """Return a view of each part, and this image's rows that may score above `floor`."""
        parts = {}
        for part, (name, width, span, _) in self.parts.items():
            array = outputs[name]
            rows = array.reshape(width, -1).T if self.table.transposed else array.reshape(-1, width)
            parts[part] = rows[:, span]
        bound = next(parts[part] for part in _SCORING if part in parts)
        hopeful = (bound.max(axis=1) > floor) | (self.table.activation != "none")
        if "image" in parts:
            hopeful &= parts["image"][:, 0] == getattr(outputs, "index", 0)
        if "count" in parts:
            hopeful &= np.arange(len(hopeful)) < parts.pop("count")[0, 0]
        return parts, np.flatnonzero(hopeful)

    def _scores(self, rows: Tensors) -> Array:
        """Return a column for each class, or one where the model has chosen the class."""
        scores = rows["score" if "score" in rows else "scores"].astype(np.float32, copy=False)
        objectness = rows.get("objectness")
        if self.table.activation == "softmax" and "scores" in rows:
            scores = softmax(scores)[:, :-1]
        elif self.table.activation == "sigmoid":
            scores, objectness = (
                sigmoid(scores),
                None if objectness is None else sigmoid(objectness),
            )
        return scores if objectness is None else scores * objectness

    def _corners(self, boxes: Array, chosen: Array) -> Array:
        form = self.table.box_form
        first, second = np.hsplit(boxes[:, [1, 0, 3, 2]] if form == "corners-yx" else boxes, 2)
        first = self._pixels(first, chosen)
        if self.table.units == "cells" and not form.startswith("corners"):
            second = np.exp(second) * self.cells[chosen, 2:]
        else:
            second = self._pixels(second, chosen)
        if form == "centre":
            return corners(first, second)
        return np.hstack([first, first + second if form == "corner-size" else second])

    def _keypoints(self, columns: Array, chosen: Array) -> Array:
        count, values = self.parts["keypoints"].shape
        points = np.ones((len(chosen) * count, 3), np.float32)  # without a score, a point is seen
        points[:, :values] = columns.reshape(-1, values)
        points[:, :2] = self._pixels(points[:, :2], chosen.repeat(count))
        return points.reshape(-1, count, 3)

    def _pixels(self, points: Array, chosen: Array) -> Array:
        """Return rows of x and y in the input's pixels."""
        if self.table.units == "fractions":
            points = points * np.array([self.layout.width, self.layout.height], np.float32)
        elif self.table.units == "cells":
            points = (points + self.cells[chosen, :2]) * self.cells[chosen, 2:]
        return points

    def _grid_cells(self) -> Array:
        """Return the column, row and stride of each box."""
        shape = self.model.shapes_by_name[self.parts["box"].output]
        if not (strides := grid_strides(self.model, (0, *shape)[self.table.transposed - 2])):
            raise self.mismatch("one row for each cell of the grids at strides 8, 16 and 32")
        cells = [
            (x, y, stride)
            for stride in strides
            for y in range(-(-self.layout.height // stride))
            for x in range(-(-self.layout.width // stride))
        ]
        return np.array(cells, np.float32)


def grid_strides(model: Signature, cells: int) -> tuple[int, ...]:
    """Return the usual strides whose grids have this many cells in all, or none."""
    if (layout := model.layout) is not None:
        for strides in _STRIDES:
            if sum((-layout.height // s) * (-layout.width // s) for s in strides) == cells:
                return strides
    return ()
