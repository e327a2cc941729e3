"""The pre- and post-processing that all peers share, in OpenCV and NumPy."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Sequence

import cv2
import numpy as np

import jedic
from jedic.arrays import Array

THRESHOLD, NMS = 0.25, 0.45  # jedic's defaults
_CLASSES = 80


class Yolo:
    def __init__(self, graph: jedic.Graph) -> None:
        self.heads = graph.metadata.get("darknet", {}).get("heads", ())
        self.input = graph.inputs[0].name
        self.outputs = [head["output"] for head in self.heads] or [graph.outputs[0].name]
        self.size = tuple(graph.inputs[0].shape[:1:-1])

    def read(self, picture: Path | Array) -> tuple[Array, tuple[int, int]]:
        """Return the network's input, and the image's width and height."""
        pixels, size = self.read_bytes(picture)
        return cv2.dnn.blobFromImage(pixels[0], 1 / 255, swapRB=True), size

    def read_bytes(self, picture: Path | Array) -> tuple[Array, tuple[int, int]]:
        """The same as NHWC bytes, for a peer that scales them itself."""
        image = cv2.imread(str(picture)) if isinstance(picture, Path) else picture
        return self._fit(image)[None], image.shape[1::-1]

    def _fit(self, image: Array) -> Array:
        return cv2.resize(image, self.size)

    def detect(self, outputs: Sequence[Array], size: tuple[int, int]) -> Array:
        """Return rows of left, top, width, height, score and class, for one image's heads."""
        found = self._candidates(outputs, size)
        # JetPack 5's OpenCV has no NMSBoxesBatched, so the classes are moved apart as it does.
        boxes = found[:, :4].astype(float)
        boxes[:, 0] += found[:, 5] * 3 * np.abs(boxes).max(initial=0)
        kept = cv2.dnn.NMSBoxes(boxes, found[:, 4], THRESHOLD, NMS)
        return found[np.asarray(kept, int).ravel()]

    def _candidates(self, outputs: Sequence[Array], size: tuple[int, int]) -> Array:
        found = np.concatenate([self._decode(*pair) for pair in zip(self.heads, outputs)])
        found[:, :4] *= size * 2
        return found

    def _decode(self, head: dict, raw: Array) -> Array:
        anchors, grid, stretch = np.array(head["anchors"]), raw.shape[:-3:-1], head["scale_x_y"]
        raw = raw.reshape(len(anchors), -1, *raw.shape[-2:])
        anchor, row, column = (raw[:, 4] > math.log(THRESHOLD / (1 - THRESHOLD))).nonzero()
        raw = raw[anchor, :, row, column]
        active = 1 / (1 + np.exp(-raw))
        centres = (np.stack([column, row], 1) + active[:, :2] * stretch - (stretch - 1) / 2) / grid
        sizes = np.exp(raw[:, 2:4]) * anchors[anchor] / self.size
        scores = active[:, 4:5] * active[:, 5:]
        box, classes = (scores > THRESHOLD).nonzero()
        corners = centres - sizes / 2
        return np.column_stack([corners[box], sizes[box], scores[box, classes], classes])


class YoloV8(Yolo):
    """A letterbox, and one table of boxes and scores."""

    def _fit(self, image: Array) -> Array:
        zoom, (left, top) = self._letterbox(image.shape[1::-1])
        image = cv2.resize(image, None, fx=zoom, fy=zoom) if zoom != 1 else image
        right, bottom = self.size[0] - left - image.shape[1], self.size[1] - top - image.shape[0]
        margins = top, bottom, left, right
        return cv2.copyMakeBorder(image, *margins, cv2.BORDER_CONSTANT, value=[114] * 3)

    def _candidates(self, outputs: Sequence[Array], size: tuple[int, int]) -> Array:
        table, (zoom, corner) = self._hopeful_rows(outputs[0][0]), self._letterbox(size)
        box, classes = (table[:, 4:] > THRESHOLD).nonzero()
        centres, sizes, scores = table[box, :2], table[box, 2:4], table[box, 4 + classes]
        return np.column_stack(
            [(centres - sizes / 2 - corner) / zoom, sizes / zoom, scores, classes]
        )

    def _hopeful_rows(self, table: Array) -> Array:
        """A segmenter's mask weights are left out, so a peer is spared its masks."""
        table = table[: 4 + _CLASSES]
        return table[:, table[4:].max(axis=0) > THRESHOLD].T

    def _letterbox(self, size: tuple[int, int]) -> tuple[float, list[int]]:
        zoom = min(side / own for side, own in zip(self.size, size))
        return zoom, [(side - round(own * zoom)) // 2 for side, own in zip(self.size, size)]


class YoloV5(YoloV8):
    """A row for each box, with its objectness."""

    def _hopeful_rows(self, table: Array) -> Array:
        table = table[table[:, 4] > THRESHOLD]
        return np.hstack([table[:, :4], table[:, 4:5] * table[:, 5:]])
