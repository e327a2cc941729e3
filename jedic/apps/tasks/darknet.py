"""Decode raw YOLO heads as darknet does: [yolo], [Gaussian_yolo], [region] and [detection]."""

from __future__ import annotations

import math
from itertools import groupby
from typing import ClassVar, Iterator, List, Literal, Sequence, Tuple

import msgspec
import numpy as np

from jedic.apps.pixels import Image
from jedic.apps.results import Detections
from jedic.apps.tasks.detector import NOTHING, Detector, joined, logit, sigmoid, softmax
from jedic.apps.tasks.evidence import Signature, Tensors
from jedic.apps.tasks.graph_form import Candidates, Nodes, Tail, Tensor
from jedic.apps.tasks.preprocessing import UNIT, Letterbox
from jedic.apps.tasks.task import GREEDY_BETA, AnchorHeads, BareHeads, Decoder, Reading
from jedic.arrays import Array
from jedic.errors import InputError

DARKNETS = {**UNIT, "interpolation": "darknet", "pad": 127.5}  # way of preparing an image


class Head(msgspec.Struct, kw_only=True):
    type: Literal["yolo", "Gaussian_yolo", "region", "detection"]
    output: str
    classes: int
    anchors: List[Tuple[float, float]] = []  # in pixels; for a region, in cells
    scale_x_y: float = 1.0
    new_coords: bool = False  # the network applied the sigmoids, and sizes are squares
    nms_kind: str = "default"
    beta_nms: float = GREEDY_BETA
    coords: int = 4
    softmax: bool = False
    side: int = 7
    num: int = 1
    sqrt: bool = False

    @property
    def objectness(self) -> int:
        """Its place among an anchor's channels: after the box, and before the classes."""
        return 8 if self.type == "Gaussian_yolo" else self.coords

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.type == "detection":
            return math.prod(shape[1:]) == self.side**2 * (self.classes + self.num * 5)
        channels = len(self.anchors) * (self.objectness + 1 + self.classes)
        return len(shape) == 4 and shape[1] == channels and 0 not in shape

    @property
    def kind(self) -> tuple[object, ...]:
        """Heads of one kind are decoded alike."""
        return self.type, self.classes, self.coords, self.new_coords, self.softmax


def yolo(model: Signature) -> list[Reading]:
    heads, shapes = _stored_heads(model), model.shapes_by_name
    if not heads or not all(head.fits(shapes.get(head.output, ())) for head in heads):
        raise model.mismatch(
            "the heads of a darknet cfg (for other YOLO models there are "
            "yolo-heads, yolov5, yolov8, yolox and end2end)"
        )
    resize = "letterbox" if model.evidence.darknet.get("letter_box") else "stretch"
    return [Reading(AnchorHeads(), {**DARKNETS, "resize": resize}, is_evident=True)]


def yolo_heads(model: Signature) -> list[Reading]:
    shapes = model.shapes
    if {len(shape) for shape in shapes} not in ({4}, {5}) or any(0 in shape for shape in shapes):
        raise model.mismatch("outputs that are all raw heads, of four or of five axes")
    return [Reading(BareHeads(), {**DARKNETS, "interpolation": "linear"})]


class Yolo(Detector):
    """A darknet detector, whose heads were described by its cfg."""

    usual_decoder: ClassVar[Decoder] = AnchorHeads()
    _has_sigmoids_inside = True  # with `new_coords`

    def setup(self) -> None:
        super().setup()
        self.require("nms_beta", 0, 100)
        self.heads = self.find_heads()
        self.classes = max(head.classes for head in self.heads)
        self.priors = {
            head.output: self._priors_of(head, *self.model.shapes_by_name[head.output][2:4])
            for head in self.heads
            if head.type != "detection"
        }
        last = self.heads[-1]  # darknet asks the last head
        as_cfg = {"greedynms": GREEDY_BETA, "diounms": last.beta_nms}.get(last.nms_kind)
        betas = {"cfg": as_cfg, "iou": None, "diou": self.decoder.nms_beta}
        self.nms_beta = betas[self.decoder.nms_kind]

    def find_heads(self) -> list[Head]:
        return _stored_heads(self.model)

    def preprocess(self, image: Image, inputs: Tensors) -> Letterbox:
        placement: Letterbox = super().preprocess(image, inputs)
        if self.options["resize"] != "letterbox":
            return placement
        # Darknet pads by whole pixels, yet maps boxes back as if the image were exactly centred.
        spare = self.layout.width - placement.new_width, self.layout.height - placement.new_height
        return placement._replace(left=spare[0] / 2, top=spare[1] / 2)

    def decode(self, outputs: Tensors) -> Detections:
        return joined([self.decode_head(head, outputs[head.output][0]) for head in self.heads])

    def decode_head(self, head: Head, raw: Array) -> Detections:
        if head.type == "detection":
            return self._decode_grid(head, raw.ravel().astype(np.float32))
        raw = raw.reshape(len(head.anchors), head.objectness + 1 + head.classes, -1)
        # No score is above its objectness, so nearly all cells go before any arithmetic.
        floor = self.threshold if head.new_coords else logit(self.threshold)
        anchor, cell = (raw[:, head.objectness] > floor).nonzero()
        if not len(cell):
            return NOTHING
        raw = raw[anchor, :, cell].astype(np.float32, copy=False)

        active = raw if head.new_coords else sigmoid(raw)
        certainty, classes = active[:, head.objectness, None], active[:, head.objectness + 1 :]
        offsets, sizes = active[:, 0:2], raw[:, 2:4]
        if head.type == "Gaussian_yolo":  # each coordinate is followed by its uncertainty
            offsets, sizes = active[:, 0:4:2], raw[:, 4:8:2]
            certainty = certainty * (1 - active[:, 1:8:2].mean(axis=1, keepdims=True))
        if head.type == "region":
            classes = raw[:, head.objectness + 1 :]
            classes = softmax(classes) if head.softmax else classes

        origins, reach, anchors = self.priors[head.output]
        sizes = anchors[anchor] * (4 * np.square(sizes) if head.new_coords else np.exp(sizes))
        return self.candidates(origins[cell] + offsets * reach, sizes, certainty * classes)

    def _priors_of(self, head: Head, rows: int, columns: int) -> tuple[Array, Array, Array]:
        """Return each cell's centre at offset 0, how far offset 1 moves it, and the anchors."""
        stride = np.array([self.layout.width / columns, self.layout.height / rows], np.float32)
        origins = column_and_row(np.arange(rows * columns), columns) - (head.scale_x_y - 1) / 2
        anchors = np.array(head.anchors, np.float32) * (stride if head.type == "region" else 1)
        return origins * stride, head.scale_x_y * stride, anchors

    def _decode_grid(self, head: Head, raw: Array) -> Detections:
        """YOLOv1 lists every cell's classes, then every box's objectness, then the boxes."""
        cells = head.side**2
        classes, objectness, boxes = np.split(raw, np.cumsum([head.classes, head.num]) * cells)
        classes, boxes = classes.reshape(cells, -1), boxes.reshape(-1, 4)
        cell = np.arange(cells).repeat(head.num)
        size = np.array([self.layout.width, self.layout.height], np.float32)
        centres = (column_and_row(cell, head.side) + boxes[:, :2]) / head.side * size
        sizes = boxes[:, 2:] ** (2 if head.sqrt else 1) * size
        scores = objectness[:, None] * (softmax(classes) if head.softmax else classes)[cell]
        return self.candidates(centres, sizes, scores)

    def tail(self, new: Nodes, top_k: int | None) -> Tail:
        tail = new.best_candidates(self.decode_in_graph(new), top_k)
        heads = [head.output for head in self.heads]
        tail.outputs.update({x: new.output(x) for x in self.model.shapes_by_name if x not in heads})
        return tail

    def decode_in_graph(self, new: Nodes) -> Candidates:
        """Heads of one kind are joined while raw, so that boxes can be chosen before decoding."""
        parts = []
        for _, group in groupby(self.heads, lambda head: head.kind):
            heads = list(group)
            if heads[0].type == "detection":
                parts += [self._grid_in_graph(new, head) for head in heads]
            else:
                raw = new.join(*(_head_table(new, head) for head in heads), axis=2)
                parts.append(self._anchors_in_graph(new, heads, raw))
        scores = []
        for part in parts:
            pads = [0, 0, 0, 0, self.classes - part.scores.shape[1], 0]
            scores.append(new.op("Pad", part.scores, pads) if any(pads) else part.scores)
        corners = new.join(*(part.corners for part in parts), axis=2)
        return Candidates(corners, new.join(*scores, axis=2))

    def _anchors_in_graph(self, new: Nodes, heads: Sequence[Head], raw: Tensor) -> Candidates:
        head, op = heads[0], new.op

        def active(*places: int) -> Tensor:
            values = new.pick(raw, *places)
            is_active = head.new_coords and self._has_sigmoids_inside
            return values if is_active else op("Sigmoid", values)

        step, certainty = 2 if head.type == "Gaussian_yolo" else 1, active(head.objectness)
        if step == 2:
            doubt = op("ReduceMean", active(1, 3, 5, 7), axes=[1])
            certainty = op("Mul", certainty, op("Sub", 1.0, doubt))
        if head.type == "region":
            classes = new.take(raw, head.objectness + 1, raw.shape[1])
            classes = op("Softmax", classes, axis=1) if head.softmax else classes
        else:
            classes = active(*range(head.objectness + 1, raw.shape[1]))

        if head.new_coords:
            roots = op("Mul", active(2 * step, 3 * step), 2.0)
            sizes = op("Mul", roots, roots)
        else:
            sizes = op("Exp", new.pick(raw, 2 * step, 3 * step))
        priors = zip(*self._priors_by_row(heads))
        origins, reach, anchors = (new.table(np.concatenate(x)) for x in priors)
        centres = op("Add", op("Mul", active(0, step), reach), origins)
        corners = new.corners(centres, op("Mul", sizes, anchors))
        return Candidates(corners, op("Mul", classes, certainty))

    def _priors_by_row(self, heads: Sequence[Head]) -> Iterator[list[Array]]:
        for origins, reach, anchors in (self.priors[head.output] for head in heads):
            yield [x.reshape(-1, 2) for x in np.broadcast_arrays(origins, reach, anchors[:, None])]

    def _grid_in_graph(self, new: Nodes, head: Head) -> Candidates:
        op, cells, raw = new.op, head.side**2, new.reshaped(new.floats(new.output(head.output)), -1)
        ends = np.cumsum([0, head.classes, head.num, 4 * head.num]) * cells
        classes, objectness, boxes = (
            new.transposed(new.reshaped(new.take(raw, start, stop), -1, width))
            for start, stop, width in zip(ends, ends[1:], (head.classes, 1, 4))
        )
        cell = np.arange(cells).repeat(head.num)
        size = np.array([self.layout.width, self.layout.height])
        classes = op("Softmax", classes, axis=1) if head.softmax else classes
        centres = op("Add", new.take(boxes, 0, 2), new.table(column_and_row(cell, head.side)))
        sizes = new.take(boxes, 2, 4)
        sizes = op("Mul", op("Mul", sizes, sizes) if head.sqrt else sizes, new.table(size))
        corners = new.corners(op("Mul", centres, new.table(size / head.side)), sizes)
        scores = op("Mul", op("Gather", classes, cell.tolist(), axis=2), objectness)
        return Candidates(corners, scores)


class YoloHeads(Yolo):
    """Raw anchor-based heads that come without a cfg.

    Outputs of N x channels x H x W are read as YOLOv3's, and of N x anchors x H x W x channels as
    YOLOv5's and YOLOv7's.
    """

    _has_sigmoids_inside = False

    def find_heads(self) -> list[Head]:
        shapes, anchors = self.model.shapes, self.decoder.anchors
        count, odd = divmod(len(anchors), 2 * len(shapes))
        if odd or not count:
            raise InputError(
                f"{len(anchors)} numbers do not make anchors for {len(shapes)} heads.",
                "Give each head as many, finest head first: --app-option anchors=W,H,W,H,...",
            )
        heads = []
        finest_first = sorted(zip(shapes, self.model.outputs), key=lambda pair: -pair[0][2])
        for (shape, tensor), own in zip(finest_first, np.reshape(anchors, (-1, count, 2))):
            is_v5 = len(shape) == 5
            channels = shape[1] * shape[4] if is_v5 else shape[1]
            if channels % count or channels // count <= 5 or (is_v5 and shape[1] != count):
                raise self.model.mismatch(
                    f"heads of {count} anchors, each with a box, a score and classes"
                )
            head = Head(type="yolo", output=tensor.name, classes=channels // count - 5)
            head.anchors, head.new_coords = own.tolist(), is_v5
            head.scale_x_y = 2.0 if is_v5 else self.decoder.scale_x_y
            heads.append(head)
        return heads

    def decode_head(self, head: Head, raw: Array) -> Detections:
        if head.new_coords:
            raw = sigmoid(np.moveaxis(raw, 3, 1).reshape(-1, *raw.shape[1:3]).astype(np.float32))
        return super().decode_head(head, raw)


def _head_table(new: Nodes, head: Head) -> Tensor:
    """The rows run through the cells of each anchor in turn."""
    raw, channels = new.floats(new.output(head.output)), head.objectness + 1 + head.classes
    if len(raw.shape) == 5:
        return new.transposed(new.reshaped(raw, -1, channels))
    raw = new.reshaped(raw, len(head.anchors), channels, -1)
    return new.reshaped(new.op("Transpose", raw, perm=[0, 2, 1, 3]), channels, -1)


def _stored_heads(model: Signature) -> list[Head]:
    try:
        return msgspec.convert(model.evidence.darknet["heads"], List[Head], strict=False)
    except (KeyError, msgspec.ValidationError):
        return []


def column_and_row(cell: Array, columns: int) -> Array:
    return np.stack(np.divmod(cell, columns)[::-1], axis=1).astype(np.float32)
