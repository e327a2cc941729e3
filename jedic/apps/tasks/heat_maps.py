"""CenterNet: objects are the peaks of a heat map."""

from __future__ import annotations

import cv2
import numpy as np

from jedic.apps.results import Detections
from jedic.apps.tasks.darknet import column_and_row
from jedic.apps.tasks.detector import Detector, corners, logit, sigmoid
from jedic.apps.tasks.evidence import Signature, Tensors
from jedic.apps.tasks.graph_form import Candidates, Nodes
from jedic.apps.tasks.preprocessing import UNIT
from jedic.apps.tasks.task import Objects, Reading

_PEAK_TOLERANCE = 1e-6
_IMAGES = {
    **UNIT,
    "resize": "letterbox",
    "pad": 0.0,
    "channels": "bgr",
    "mean": (0.408, 0.447, 0.470),
    "std": (0.289, 0.274, 0.278),
}


def centernet(model: Signature) -> list[Reading]:
    shapes = model.shapes_by_name
    heat = shapes.get("hm", ())
    if len(heat) != 4 or any(shapes.get(n) != (heat[0], 2, *heat[2:]) for n in ("wh", "reg")):
        raise model.mismatch("outputs named hm, wh and reg, on one grid")
    is_evident = shapes.keys() == {"hm", "hm_max", "wh", "reg"}
    return [Reading(Objects(max_detections=100), _IMAGES, is_evident)]


class CenterNet(Detector):
    """Outputs `hm`, `wh` and `reg`. With `hm_max`, the pooled map, `hm` has had its sigmoid."""

    def setup(self) -> None:
        super().setup()
        _, self.classes, rows, columns = self.model.shapes_by_name["hm"]
        self._is_raw = "hm_max" not in self.model.shapes_by_name
        self._stride = np.array([self.layout.width / columns, self.layout.height / rows])

    def decode(self, outputs: Tensors) -> Detections:
        heat = outputs["hm"][0].astype(np.float32, copy=False)
        if self._is_raw:
            pooled = np.stack([cv2.dilate(plane, np.ones((3, 3), np.uint8)) for plane in heat])
        else:
            pooled = outputs["hm_max"][0]
        peaks = np.flatnonzero(heat > (logit(self.threshold) if self._is_raw else self.threshold))
        peaks = peaks[heat.take(peaks) >= pooled.take(peaks) - _PEAK_TOLERANCE]
        most = self.options["max_detections"]
        if len(peaks) > most:
            peaks = np.sort(peaks[np.argpartition(-heat.take(peaks), most)[:most]])

        classes, y, x = np.unravel_index(peaks, heat.shape)
        centres = (np.stack([x, y], axis=1) + outputs["reg"][0][:, y, x].T) * self._stride
        sizes = outputs["wh"][0][:, y, x].T.clip(min=0) * self._stride
        scores = sigmoid(heat.take(peaks)) if self._is_raw else heat.take(peaks)
        return Detections(corners(centres, sizes), scores, classes)

    def decode_in_graph(self, new: Nodes) -> Candidates:
        op, heat = new.op, new.floats(new.output("hm"))
        if self._is_raw:
            pooled = op("MaxPool", heat, kernel_shape=[3, 3], pads=[1] * 4)
        else:
            pooled = new.floats(new.output("hm_max"))
        is_below = op("Less", heat, op("Sub", pooled, _PEAK_TOLERANCE))
        scores = op("Where", is_below, 0.0, op("Sigmoid", heat) if self._is_raw else heat)

        offsets, sizes = (new.reshaped(new.floats(new.output(x)), 2, -1) for x in ("reg", "wh"))
        cells = new.table(column_and_row(np.arange(sizes.shape[2]), heat.shape[3]))
        centres = op("Mul", op("Add", offsets, cells), new.table(self._stride))
        sizes = op("Mul", op("Relu", sizes), new.table(self._stride))
        return Candidates(new.corners(centres, sizes), new.reshaped(scores, self.classes, -1))
