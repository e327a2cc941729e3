"""Decode raw YOLO heads as darknet does: [yolo], [Gaussian_yolo], [region] and [detection]."""

from __future__ import annotations

import math
from typing import Any, ClassVar, List, Literal, Mapping, Tuple

import msgspec
import numpy as np

from jedic.apps.pixels import Image
from jedic.apps.results import Detections
from jedic.apps.tasks.application import Signature, Tensors
from jedic.apps.tasks.detector import NOTHING, Detector, joined, logit, sigmoid, softmax
from jedic.apps.tasks.preprocessing import Placement
from jedic.arrays import Array
from jedic.errors import InputError, choose

_GREEDY_BETA = 0.6  # darknet's "greedynms" is DIoU with this exponent, whatever beta_nms says
_YOLOV3_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)


class Head(msgspec.Struct, kw_only=True):
    type: Literal["yolo", "Gaussian_yolo", "region", "detection"]
    output: str
    classes: int
    anchors: List[Tuple[float, float]] = []  # in pixels; for a region, in cells
    scale_x_y: float = 1.0
    new_coords: bool = False  # the network applied the sigmoids, and sizes are squares
    nms_kind: str = "default"
    beta_nms: float = _GREEDY_BETA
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


class Yolo(Detector):
    """A darknet detector, whose heads were described by its cfg."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "interpolation": "darknet",
        "pad": 127.5,
        "nms": 0.45,
        "nms_kind": "cfg",
        "nms_beta": _GREEDY_BETA,
    }

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        heads = _stored_heads(model)
        return bool(heads) and all(head.output in model.shapes_by_name for head in heads)

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        letterbox = model.facts.get("darknet", {}).get("letter_box")
        return {**super().defaults_for(model), "resize": "letterbox" if letterbox else "stretch"}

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
        as_cfg = {"greedynms": _GREEDY_BETA, "diounms": last.beta_nms}.get(last.nms_kind)
        betas = {"cfg": as_cfg, "iou": None, "diou": self.options["nms_beta"]}
        self.nms_beta = betas[choose("nms_kind", self.options["nms_kind"], betas)]

    def find_heads(self) -> list[Head]:
        heads, shapes = _stored_heads(self.model), self.model.shapes_by_name
        if not heads or not all(head.fits(shapes.get(head.output, ())) for head in heads):
            raise self.mismatch(
                "the heads of a darknet cfg (for other YOLO models there are "
                "yolo-heads, yolov5, yolov8, yolox and end2end)"
            )
        return heads

    def preprocess(self, image: Image, inputs: Tensors) -> Placement:
        placement: Placement = super().preprocess(image, inputs)
        if self.options["resize"] != "letterbox":
            return placement
        # Darknet pads by whole pixels, yet maps boxes back as if the image were exactly centred.
        spare = self.layout.width - placement.across, self.layout.height - placement.down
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


class YoloHeads(Yolo):
    """Raw anchor-based heads that come without a cfg. `anchors` run from the finest head up.

    Outputs of N x channels x H x W are read as YOLOv3's, and of N x anchors x H x W x channels as
    YOLOv5's and YOLOv7's.
    """

    defaults: ClassVar[Mapping[str, Any]] = {
        "interpolation": "linear",
        "anchors": _YOLOV3_ANCHORS,
        "scale_x_y": 1.0,
    }

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        return False

    def find_heads(self) -> list[Head]:
        shapes, anchors = self.model.shapes, self.options["anchors"]
        if {len(shape) for shape in shapes} not in ({4}, {5}) or any(0 in s for s in shapes):
            raise self.mismatch("outputs that are all raw heads, of four or of five axes")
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
                raise self.mismatch(
                    f"heads of {count} anchors, each with a box, a score and classes"
                )
            head = Head(type="yolo", output=tensor.name, classes=channels // count - 5)
            head.anchors, head.new_coords = own.tolist(), is_v5
            head.scale_x_y = 2.0 if is_v5 else self.options["scale_x_y"]
            heads.append(head)
        return heads

    def decode_head(self, head: Head, raw: Array) -> Detections:
        if head.new_coords:
            raw = sigmoid(np.moveaxis(raw, 3, 1).reshape(-1, *raw.shape[1:3]).astype(np.float32))
        return super().decode_head(head, raw)


def _stored_heads(model: Signature) -> list[Head]:
    try:
        return msgspec.convert(model.facts["darknet"]["heads"], List[Head], strict=False)
    except (KeyError, msgspec.ValidationError):
        return []


def column_and_row(cell: Array, columns: int) -> Array:
    return np.stack(np.divmod(cell, columns)[::-1], axis=1).astype(np.float32)
