"""Detectors that come as ONNX files: YOLOv5, YOLOv8, YOLOX, those with NMS inside, and DETR."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping

import numpy as np

from jedic.apps.application import Model, Tensors
from jedic.apps.detector import Detector, corners, sigmoid, softmax
from jedic.apps.images import Image
from jedic.apps.preprocessing import IMAGENET
from jedic.apps.results import Detections
from jedic.runtime.sessions import Array

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))


class YoloV5(Detector):
    """YOLOv5, v6 and v7: a row for each box, of centre, size, objectness and classes."""

    defaults: ClassVar[Mapping[str, Any]] = {"resize": "letterbox", "nms": 0.45}

    @classmethod
    def recognises(cls, model: Model) -> bool:
        first, *rest = model.shapes  # older exports give the raw heads as well
        rows = len(first) == 3 and first[2] > 5 and first[1] % 3 == 0
        return rows and bool(_strides(model, first[1] // 3)) and all(len(s) == 5 for s in rest)

    def setup(self) -> None:
        super().setup()
        shape = self.model.shapes[0]
        if len(shape) != 3 or not 5 < shape[2] < shape[1]:
            raise self.mismatch("a first output of batch x boxes x (5 + classes)")
        self.classes = shape[2] - 5

    def decode(self, outputs: Tensors) -> Detections:
        table = outputs[self.model.outputs[0].name][0]
        chosen = np.flatnonzero(table[:, 4] > self.threshold)
        rows = table[chosen].astype(np.float32, copy=False)
        return self.candidates(*self.boxes(rows, chosen), rows[:, 4:5] * rows[:, 5:])

    def boxes(self, rows: Array, chosen: Array) -> tuple[Array, Array]:
        """Return the centres and sizes of the `chosen` rows."""
        return rows[:, 0:2], rows[:, 2:4]


class YoloX(YoloV5):
    """Rows like YOLOv5's, but with boxes relative to their cells, unless `decoded`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resize": "letterbox-corner",
        "channels": "bgr",
        "scale": 1.0,
        "decoded": False,
    }

    @classmethod
    def recognises(cls, model: Model) -> bool:
        # YOLOv6 has the same shape, and only its exporter's names tell it apart.
        names, shape = [tensor.name for tensor in model.outputs], model.shapes[0]
        rows = len(shape) == 3 and shape[2] > 5
        return names == ["output"] and rows and bool(_strides(model, shape[1]))

    def setup(self) -> None:
        super().setup()
        if not (strides := _strides(self.model, self.model.shapes[0][1])):
            raise self.mismatch("one row for each cell of the grids at strides 8, 16 and 32")
        height, width = self.layout.height, self.layout.width
        cells = [
            (x, y, stride)
            for stride in strides
            for y in range(-(-height // stride))
            for x in range(-(-width // stride))
        ]
        self._cells = np.array(cells, np.float32)

    def boxes(self, rows: Array, chosen: Array) -> tuple[Array, Array]:
        if self.options["decoded"]:
            return super().boxes(rows, chosen)
        place, stride = np.split(self._cells[chosen], [2], axis=1)
        return (rows[:, 0:2] + place) * stride, np.exp(rows[:, 2:4]) * stride


class YoloV8(Detector):
    """YOLOv8, v9 and 11: a column for each box, of centre, size and classes."""

    defaults: ClassVar[Mapping[str, Any]] = {"resize": "letterbox", "nms": 0.45}

    @classmethod
    def recognises(cls, model: Model) -> bool:
        first, *rest = model.shapes
        columns = len(first) == 3 and first[1] > 4 and bool(_strides(model, first[2]))
        return columns and not rest and model.facts.get("task", "detect") == "detect"

    def setup(self) -> None:
        super().setup()
        shape = self.model.shapes[0]
        if len(shape) != 3 or not 4 < shape[1] < shape[2]:
            raise self.mismatch("a first output of batch x (4 + classes) x boxes")
        self.classes = shape[1] - 4

    def decode(self, outputs: Tensors) -> Detections:
        table = outputs[self.model.outputs[0].name][0]
        rows = table[:, table[4:].max(axis=0) > self.threshold].T.astype(np.float32)
        return self.candidates(rows[:, 0:2], rows[:, 2:4], rows[:, 4:])


class EndToEnd(Detector):
    """Models that give final boxes, as corners in the input's pixels.

    The forms, by their outputs:
      counted   count, boxes, scores, classes     TensorRT's EfficientNMS
      separate  boxes, scores, classes            torchvision
      rows      batch x boxes x (box, score, class)   Ultralytics' nms=True, YOLOv10
      indexed   boxes x (image, box, class, score)    YOLOv7's --end2end
    """

    defaults: ClassVar[Mapping[str, Any]] = {"resize": "letterbox"}

    @classmethod
    def recognises(cls, model: Model) -> bool:
        form = _end_to_end_form(model)
        # Many other models have one output of those shapes.
        hints = {
            "counted": True,
            "indexed": model.shapes[0][:1] == (0,),
            "rows": "task" in model.facts,
        }
        return hints.get(form or "", False)

    def setup(self) -> None:
        super().setup()
        self._form = _end_to_end_form(self.model)
        if self._form is None:
            raise self.mismatch(
                "outputs of count, boxes, scores and classes (with or without the count), or one "
                "of batch x boxes x 6, or of boxes x 7"
            )

    def decode(self, outputs: Tensors) -> Detections:
        arrays = [outputs[tensor.name] for tensor in self.model.outputs]
        if self._form == "indexed":
            rows = arrays[0][arrays[0][:, 0] == getattr(outputs, "index", 0)]
            found = Detections(rows[:, 1:5], rows[:, 6], rows[:, 5])
        elif self._form == "rows":
            found = Detections(arrays[0][0, :, :4], arrays[0][0, :, 4], arrays[0][0, :, 5])
        else:
            count = max(int(arrays.pop(0).flat[0]), 0) if self._form == "counted" else None
            # Boxes have the most axes, and whole numbers are classes. Else the order decides.
            boxes, scores, classes = sorted(arrays, key=lambda x: (-x.ndim, x.dtype.kind != "f"))
            found = Detections(boxes.reshape(-1, 4), scores.ravel(), classes.ravel())[:count]
        return found[found.scores > self.threshold]


class Detr(Detector):
    """DETR and its heirs: logits, and boxes as fractions of the input. There is no NMS.

    The last class means "no object", unless `sigmoid`, which Deformable DETR and RT-DETR need.
    """

    defaults: ClassVar[Mapping[str, Any]] = {**IMAGENET, "sigmoid": False}

    @classmethod
    def recognises(cls, model: Model) -> bool:
        names = {tensor.name for tensor in model.outputs}
        # Only the original's 92 classes tell how to read the logits.
        return "pred_boxes" in names and any(shape[2:] == (92,) for shape in model.shapes)

    def setup(self) -> None:
        super().setup()
        pair = list(zip(self.model.shapes, self.model.outputs))[:2]
        pair.sort(key=lambda output: output[0][2:] == (4,))
        if len(pair) != 2 or len(pair[0][0]) != 3 or pair[1][0] != (*pair[0][0][:2], 4):
            raise self.mismatch(
                "logits of batch x queries x classes, and batch x queries x 4 boxes"
            )
        self._logits, self._boxes = (tensor.name for _, tensor in pair)
        self.classes = pair[0][0][2] - (0 if self.options["sigmoid"] else 1)

    def preprocess(self, image: Image, inputs: Tensors) -> Any:
        for mask in self.model.inputs[1:]:  # pixel_mask: nothing is padding
            inputs[mask.name][...] = 1
        return super().preprocess(image, inputs)

    def decode(self, outputs: Tensors) -> Detections:
        logits = outputs[self._logits][0].astype(np.float32)
        boxes = outputs[self._boxes][0] * np.array([self.layout.width, self.layout.height] * 2)
        if self.options["sigmoid"]:
            return self.candidates(boxes[:, :2], boxes[:, 2:], sigmoid(logits))
        scores = softmax(logits)[:, :-1]
        found = Detections(corners(boxes[:, :2], boxes[:, 2:]), scores.max(1), scores.argmax(1))
        return found[found.scores > self.threshold]


def _strides(model: Model, cells: int) -> tuple[int, ...]:
    """Return the usual strides whose grids have this many cells in all, or none."""
    if (layout := model.layout) is not None:
        for strides in _STRIDES:
            if sum((-layout.height // s) * (-layout.width // s) for s in strides) == cells:
                return strides
    return ()


def _end_to_end_form(model: Model) -> str | None:
    shapes = model.shapes
    if len(shapes) == 1:
        return "rows" if shapes[0][2:] == (6,) else "indexed" if shapes[0][1:] == (7,) else None
    if len(shapes) not in (3, 4) or any(shape[1:] not in ((), (1,)) for shape in shapes[:-3]):
        return None
    first, second, boxes = sorted(shapes[-3:], key=len)
    if not first or first != second or boxes != (*first, 4):
        return None
    return "counted" if len(shapes) == 4 else "separate"
