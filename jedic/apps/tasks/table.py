"""Decode any detector whose outputs a `BoxTable` describes."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jedic.apps.pixels import Image
from jedic.apps.results import Detections
from jedic.apps.tasks.application import BatchOutputs
from jedic.apps.tasks.detector import Detector, corners, sigmoid, softmax
from jedic.apps.tasks.embedded import USUAL_CANDIDATES
from jedic.apps.tasks.evidence import Tensors
from jedic.apps.tasks.faults import box_fault, score_fault
from jedic.apps.tasks.graph_form import Candidates, Nodes, Tail, Tensor
from jedic.apps.tasks.planes import paste_masks
from jedic.apps.tasks.preprocessing import Letterbox
from jedic.apps.tasks.task import BoxTable, Part
from jedic.arrays import Array
from jedic.runtime.batches import Row

_SCORING = ("score", "objectness", "scores")  # the first that a table has bounds a row's scores


class ColumnSpan(NamedTuple):
    """Where a part lies."""

    output: str
    width: int  # of that output's rows
    span: slice
    shape: tuple[int, ...]  # of one row's values
    transposed: bool


class TableDetector(Detector):
    decoder: BoxTable

    def setup(self) -> None:
        super().setup()
        table = self.decoder
        self.parts: dict[str, ColumnSpan] = {}
        self.prototypes: str | None = None  # the name of that output
        if not table.columns:
            raise self.model.mismatch(
                "final boxes in a form that it knows, or --app-option columns"
            )
        if len(table.parts) > len(self.model.outputs):
            raise self.model.mismatch(f"{len(table.parts)} outputs, of {table.columns}")
        for (name, shape), parts in zip(self.model.shapes_by_name.items(), table.parts):
            if [part.name for part in parts] == ["prototypes"]:
                self.prototypes = name
            elif parts:
                self._locate(name, shape, parts)
        if "box" not in self.parts or not {"scores", "score"} & self.parts.keys():
            raise self.model.mismatch(f"outputs of boxes and scores, and not {table.columns}")
        if len({self.rows(part) for part in self.parts if part != "count"} - {0}) > 1:
            raise self.model.mismatch(f"outputs with equally many rows of {table.columns}")
        if self.prototypes or "mask" in self.parts:
            self._planes_axis = self._find_planes()
        self.classes = self.model.evidence.classes
        if "scores" in self.parts:  # after a softmax, the last stands for "no object"
            self.classes = self.parts["scores"].shape[0] - (table.activation == "softmax")
        if table.units == "cells":
            self.cells = self._grid_cells()
        self._constants = self.constant_inputs()
        self.extras = [
            *{"keypoints", "angle"} & self.parts.keys(),
            *["mask"] * bool(self.prototypes),
        ]
        self.has_fixed_rows = "image" not in self.parts and all(map(self.rows, self.parts))

    def constant_inputs(self) -> dict[str, Any]:
        """Return the inputs that ask about the image. Boxes then come in the input's pixels."""
        size = self.layout.width, self.layout.height
        known = {"orig_target_sizes": size, "im_shape": size[::-1], "scale_factor": 1}
        shapes = {tensor.name: tensor.shape or () for tensor in self.model.inputs[1:]}
        masks = {name: 1 for name, shape in shapes.items() if len(shape) == 3}  # none is padding
        return {**masks, **{x: known[x] for x in known if shapes.get(x, ())[-1:] == (2,)}}

    def preprocess(self, image: Image, inputs: Tensors) -> Any:
        for name, value in self._constants.items():
            inputs[name][...] = value
        return super().preprocess(image, inputs)

    def decode(self, outputs: Tensors) -> Detections:
        """The `masks` are still weights: only the boxes that are kept are worth a mask."""
        parts, chosen = self._read(outputs, self.threshold)
        scores = self._scores({part: parts[part][chosen] for part in _SCORING if part in parts})
        if self.decoder.best_class or self.decoder.activation == "softmax":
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
        self, found: Detections, placement: Letterbox, outputs: BatchOutputs, row: int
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
        return score_fault(self.decoder, rows) or box_fault(
            self.decoder, boxes, scores[used], max(self.layout.width, self.layout.height)
        )

    def _locate(self, output: str, shape: tuple[int, ...], parts: list[Part]) -> None:
        fixed, names = sum(part.width for part in parts), [part.name for part in parts]
        transposed = self.decoder.transposed
        if names == ["scores"] and "box" in self.parts and len(shape) == 3:
            rows = self.rows("box") // (shape[0] or 1)  # so that it may lie the other way
            transposed ^= shape[1 + transposed] != rows == shape[2 - transposed]
        width = 1 if fixed == 1 == len(parts) else (0, 0, *shape)[-1 - transposed]
        spare = width - fixed
        is_filled = (
            spare > (self.decoder.activation == "softmax") if "scores" in names else not spare
        )
        if not is_filled or "prototypes" in names:
            raise self.model.mismatch(f"outputs whose columns are {self.decoder.columns}")
        start = 0
        for part in parts:
            sizes, end = part.shape if part.width else (spare,), start + (part.width or spare)
            if part.name in self.parts:
                raise self.model.mismatch(f"columns that name {part.name} only once")
            if part.name != "skip":
                self.parts[part.name] = ColumnSpan(
                    output, width, slice(start, end), sizes, transposed
                )
            start = end

    def rows(self, part: str) -> int:
        """Return how many rows a batch has, or 0 if the data decides."""
        output, width, *_ = self.parts[part]
        return int(np.prod(self.model.shapes_by_name[output])) // width

    def _find_planes(self) -> int:
        shape = self.model.shapes_by_name.get(self.prototypes or "", ())
        is_last = self.model.evidence.channel_axes.get(self.prototypes or "") == 3
        for axis in ((3, 1) if is_last else (1, 3)) if len(shape) == 4 else ():
            rows = self.rows("box") // (shape[0] or 1)
            if shape[axis] == (self.parts["mask"].shape[0] if "mask" in self.parts else rows):
                return axis
        raise self.model.mismatch("an output of prototypes, with a plane for each mask column")

    def _read(self, outputs: Tensors, floor: float) -> tuple[dict[str, Array], Array]:
        """Return a view of each part, and this image's rows that may score above `floor`."""
        parts = {}
        for part, (name, width, span, _, transposed) in self.parts.items():
            array = outputs[name]
            rows = array.reshape(width, -1).T if transposed else array.reshape(-1, width)
            parts[part] = rows[:, span]
        bound = next(parts[part] for part in _SCORING if part in parts)
        hopeful = (bound.max(axis=1) > floor) | (self.decoder.activation != "none")
        if "image" in parts:
            hopeful &= np.rint(parts["image"][:, 0]) == getattr(outputs, "index", 0)
        if "count" in parts:
            places = np.arange(len(hopeful)) - self._first_row(outputs)
            hopeful &= (places >= 0) & (places < parts.pop("count")[0, 0])
        return parts, np.flatnonzero(hopeful)

    def _first_row(self, outputs: Tensors) -> int:
        """Paddle lists the boxes of a whole batch in one table, image after image."""
        boxes, counts = (self.parts[part].output for part in ("box", "count"))
        if not isinstance(outputs, Row) or outputs[boxes] is not outputs.batch.get(boxes):
            return 0
        return int(outputs.batch[counts].ravel()[: outputs.index].sum())

    def _scores(self, rows: Tensors) -> Array:
        """Return a column for each class, or one where the model has chosen the class."""
        scores = rows["score" if "score" in rows else "scores"].astype(np.float32, copy=False)
        objectness = rows.get("objectness")
        if self.decoder.activation == "softmax" and "scores" in rows:
            scores = softmax(scores)[:, :-1]
        elif self.decoder.activation == "sigmoid":
            scores, objectness = (
                sigmoid(scores),
                None if objectness is None else sigmoid(objectness),
            )
        return scores if objectness is None else scores * objectness

    def _corners(self, boxes: Array, chosen: Array) -> Array:
        form = self.decoder.box_form
        first, second = np.hsplit(boxes[:, [1, 0, 3, 2]] if form == "corners-yx" else boxes, 2)
        first = self._pixels(first, chosen)
        if self.decoder.units == "cells" and not form.startswith("corners"):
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
        if self.decoder.units == "fractions":
            points = points * np.array([self.layout.width, self.layout.height], np.float32)
        elif self.decoder.units == "cells":
            points = (points + self.cells[chosen, :2]) * self.cells[chosen, 2:]
        return points

    def _grid_cells(self) -> Array:
        """Return the column, row and stride of each box."""
        shape = self.model.shapes_by_name[self.parts["box"].output]
        if not (strides := self.model.grid_strides((0, *shape)[self.decoder.transposed - 2])):
            raise self.model.mismatch("one row for each cell of the grids at strides 8, 16 and 32")
        cells = [
            (x, y, stride)
            for stride in strides
            for y in range(-(-self.layout.height // stride))
            for x in range(-(-self.layout.width // stride))
        ]
        return np.array(cells, np.float32)

    # The same, as nodes

    def tail(self, new: Nodes, top_k: int | None) -> Tail | None:
        """A model that has made a choice of its own keeps its outputs."""
        batch = self.model.inputs[0].static_shape or ()
        shapes = [self.model.shapes_by_name[part.output] for part in self.parts.values()]
        is_chosen = "class" in self.parts and self.rows("box") <= batch[0] * (
            top_k or USUAL_CANDIDATES
        )
        if is_chosen or "count" in self.parts or not self.has_fixed_rows:
            return None
        if any(shape[:1] != batch[:1] for shape in shapes):
            return None
        if self.prototypes and "mask" not in self.parts:  # a plane for each row dwarfs the rest
            return None
        tail = new.best_candidates(self.decode_in_graph(new), top_k)
        tail.outputs.update({name: new.output(name) for name in filter(None, [self.prototypes])})
        return tail

    def decode_in_graph(self, new: Nodes) -> Candidates:
        tables: dict[str, Tensor] = {}
        parts = {}
        for part, (name, width, span, _, transposed) in self.parts.items():
            if name not in tables:
                sizes = (width, -1) if transposed or width == 1 else (-1, width)
                table = new.reshaped(new.output(name), *sizes)
                tables[name] = table if sizes[0] == width else new.transposed(table)
            parts[part] = new.floats(new.take(tables[name], span.start, span.stop))
        return Candidates(
            self._corners_in_graph(new, parts["box"]),
            self._scores_in_graph(new, parts),
            self.decoder.best_class or self.decoder.activation == "softmax",
            parts.get("class"),
            parts.get("mask"),
            self._keypoints_in_graph(new, parts["keypoints"]) if "keypoints" in parts else None,
            parts.get("angle"),
        )

    def _scores_in_graph(self, new: Nodes, parts: dict[str, Tensor]) -> Tensor:
        factors = [parts["score" if "score" in parts else "scores"]]
        if self.decoder.activation == "softmax" and "scores" in parts:
            factors = [new.take(new.op("Softmax", factors[0], axis=1), 0, self.classes)]
        factors += [parts["objectness"]] if "objectness" in parts else []
        if self.decoder.activation == "sigmoid":
            factors = [new.op("Sigmoid", factor) for factor in factors]
        scores = new.op("Mul", *factors) if factors[1:] else factors[0]
        if "count" not in parts:
            return scores
        places = np.arange(scores.shape[2], dtype=np.float32).reshape(1, 1, -1)
        return new.op("Where", new.op("Greater", parts["count"], places), scores, -1.0)

    def _corners_in_graph(self, new: Nodes, boxes: Tensor) -> Tensor:
        op, form = new.op, self.decoder.box_form
        places = ((1, 0), (3, 2)) if form == "corners-yx" else ((0, 1), (2, 3))
        first, second = (new.pick(boxes, *pair) for pair in places)
        first = self._pixels_in_graph(new, first)
        if self.decoder.units == "cells" and not form.startswith("corners"):
            second = op("Mul", op("Exp", second), new.table(self.cells[:, 2:]))
        else:
            second = self._pixels_in_graph(new, second)
        if form == "centre":
            return new.corners(first, second)
        return new.join(first, op("Add", first, second) if form == "corner-size" else second)

    def _keypoints_in_graph(self, new: Nodes, table: Tensor) -> Tensor:
        count, values = self.parts["keypoints"].shape
        points = new.reshaped(table, count, values, -1)
        if values == 3:
            seen = new.take(points, 2, 3, axis=2)
        else:
            seen = np.ones((points.shape[0], count, 1, points.shape[3]), np.float32)
        return new.join(self._pixels_in_graph(new, new.take(points, 0, 2, axis=2)), seen, axis=2)

    def _pixels_in_graph(self, new: Nodes, points: Tensor) -> Tensor:
        """x and y are the last axis but one."""
        if self.decoder.units == "fractions":
            size = np.array([self.layout.width, self.layout.height])
            return new.op("Mul", points, new.table(size))
        if self.decoder.units == "cells":
            moved = new.op("Add", points, new.table(self.cells[:, :2]))
            return new.op("Mul", moved, new.table(self.cells[:, 2:]))
        return points
