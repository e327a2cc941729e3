"""What all detectors share: candidates are ranked, mapped to the image, suppressed and clipped."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Collection, Sequence

import numpy as np

from jedic.apps.results import Detections
from jedic.apps.results.boxed_masks import BoxedMasks
from jedic.apps.tasks.application import Application, BatchOutputs
from jedic.apps.tasks.embedded import ANGLES, CANDIDATES, KEYPOINTS, MASK_WEIGHTS, TOP_SCORES
from jedic.apps.tasks.evidence import Tensors
from jedic.apps.tasks.graph_form import Nodes, Tail
from jedic.apps.tasks.nms import suppress, suppress_rotated
from jedic.apps.tasks.preprocessing import Letterbox
from jedic.apps.tasks.task import Decoder, Objects
from jedic.arrays import Array

_FARTHEST = 1e15  # pixels; areas stay finite in float32
_EXTRAS = (MASK_WEIGHTS, KEYPOINTS, ANGLES)
NOTHING = Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.intp))


class Detector(Application):
    """A subclass writes `decode`. An `nms` among its defaults turns suppression on."""

    kind = "detection"
    usual_decoder: ClassVar[Decoder] = Objects()
    extras: Collection[str] = ()  # the columns that it has besides boxes, scores and classes
    has_fixed_rows = True  # every image has as many candidates
    nms_beta: float | None = None  # the exponent of DIoU; None for plain IoU

    def setup(self) -> None:
        self.require("threshold", 0, 1)
        self.require("max_detections", 1, 10**9)
        if "nms" in self.options:
            self.require("nms", 0, 1)
        self.threshold: float = self.options["threshold"]

    def decode(self, outputs: Tensors) -> Detections:
        """Return the candidates above `self.threshold`, in any order and the input's pixels."""
        raise NotImplementedError

    def tail(self, new: Nodes, top_k: int | None) -> Tail | None:
        return new.best_candidates(self.decode_in_graph(new), top_k)

    def postprocess(self, placement: Letterbox, outputs: Tensors) -> Detections:
        return self._detect([placement], BatchOutputs.of_row(outputs))[0]

    def postprocess_batch(
        self, placements: Sequence[Letterbox], outputs: BatchOutputs
    ) -> list[Detections] | None:
        is_ours = type(self).postprocess is Detector.postprocess
        return self._detect(placements, outputs) if is_ours else None

    def suppressed(self, found: Detections) -> Detections:
        """Return the best of an image's candidates that NMS leaves."""
        found = _best_first(found)
        return found[self._survivors(found, found.classes, self.options["max_detections"])]

    def _detect(self, placements: Sequence[Letterbox], outputs: BatchOutputs) -> list[Detections]:
        """NumPy's calls cost more than their work here, so all frames go through each together."""
        count, most = len(placements), self.options["max_detections"]
        with np.errstate(all="ignore"):
            found, frames = self._ranked_candidates(count, outputs)
            places = np.array([_zooming(placement) for placement in placements], np.float32)
            found = _to_image(found, places if count == 1 else places[frames])
            if not np.abs(found.boxes).max(initial=0) + found.scores.sum() < _FARTHEST:
                is_sound = (np.abs(found.boxes) < _FARTHEST).all(axis=1) & (found.scores < np.inf)
                found, frames = found[is_sound], frames[is_sound]
        if count == 1:
            found = found[self._survivors(found, found.classes, most)]
            starts, sizes = [0, len(found)], places[:, 8:]
        else:
            kept = self._survivors(found, found.classes * count + frames, len(found))
            found, frames = found[kept], frames[kept]
            starts, sizes = frames.searchsorted(np.arange(count + 1)).tolist(), places[frames, 8:]
        if found.angles is None:  # clipping would move a rotated box
            np.minimum(np.maximum(found.boxes, 0), sizes, out=found.boxes)
        if (points := found.keypoints) is not None:
            points[..., :2] = np.fmin(np.fmax(points[..., :2], 0), sizes[:, None, :2])
        return [
            self._completed(found[start : min(stop, start + most)], placement, outputs, row)
            for row, (placement, start, stop) in enumerate(zip(placements, starts, starts[1:]))
        ]

    def _ranked_candidates(self, count: int, outputs: BatchOutputs) -> tuple[Detections, Array]:
        """Return all frames' in turn, each frame's from the best down, and the frame of each."""
        decoded: dict[int, Tensors | None] = {}
        if self._has_tail:
            found, frames = read_tail(outputs.arrays, self.threshold, count)
            if not (crowded := _crowded(outputs.arrays, self.threshold, count)):
                return found, frames
            assert self.task.embedding is not None
            decoded = {row: outputs.spare_row(row, self.task.embedding.spare) for row in crowded}
            outputs.truncated = [row for row in crowded if decoded[row] is None]
        parts = []
        for row in range(count):
            own = decoded.get(row) if self._has_tail else outputs.row(row)
            if own is None:
                parts.append(found[frames == row])
            else:
                self._watch(own)
                parts.append(_best_first(self.decode(own)))
        return joined(parts), np.arange(count).repeat([*map(len, parts)])

    def _survivors(self, found: Detections, groups: Array, most: int) -> Array | slice:
        """Only boxes of one group suppress each other."""
        if (limit := self.options.get("nms", 1)) >= 1 or len(found) < 2:
            return slice(most)
        if found.angles is None:
            return suppress(found.boxes, groups, limit, self.nms_beta, most)
        return suppress_rotated(found.boxes, found.angles, groups, limit, most)

    def _completed(
        self, found: Detections, placement: Letterbox, outputs: BatchOutputs, row: int
    ) -> Detections:
        """Add what only the boxes that are kept are worth."""
        return found

    def candidates(self, centres: Array, sizes: Array, scores: Array) -> Detections:
        """Return each box once for every class whose score, in its row, is above the threshold."""
        passed = np.flatnonzero(scores > self.threshold)
        box, classes = np.divmod(passed, scores.shape[1])
        return Detections(corners(centres, sizes)[box], scores.take(passed), classes)


def as_detector(app: Application) -> Detector | None:
    """For what needs more of a detector than to know its `kind`."""
    return app if isinstance(app, Detector) else None


def read_tail(outputs: Tensors, threshold: float, count: int = 1) -> tuple[Detections, Array]:
    """Return the graph's candidates in the first `count` frames, and the frame of each."""
    table = outputs[CANDIDATES][:count]
    passed = (table[..., 4] > threshold).ravel().nonzero()[0]
    rows = table.reshape(-1, 6).take(passed, axis=0)
    extras = (_taken(outputs[name], passed) if name in outputs else None for name in _EXTRAS)
    return Detections(rows[:, :4], rows[:, 4], rows[:, 5], *extras), passed // table.shape[1]


def _best_first(found: Detections) -> Detections:
    return found[np.argsort(-found.scores, kind="stable")]


def _taken(tensor: Array, rows: Array) -> Array:
    return tensor.reshape(-1, *tensor.shape[2:]).take(rows, axis=0)


def _crowded(outputs: Tensors, threshold: float, count: int) -> list[int]:
    """Return the frames in which a candidate above the threshold found no room in the tail."""
    scores = outputs[TOP_SCORES]
    if scores.shape[1] == outputs[CANDIDATES].shape[1]:
        return []
    return [row for row, best in enumerate(scores[:count, -1].tolist()) if best > threshold]


def _zooming(placement: Letterbox) -> tuple[float, ...]:
    """Return three boxes' worth: the shift and zoom that take one to the image, and its limits."""
    width, height, left, top, new_width, new_height = placement
    return (left, top) * 2 + (width / new_width, height / new_height) * 2 + (width, height) * 2


def _to_image(found: Detections, places: Array) -> Detections:
    """`places` has `_zooming`'s values: a row for each box, or one for all."""
    shift, zoom = places[:, :4], places[:, 4:8]
    boxes = (found.boxes.astype(np.float32, copy=False) - shift) * zoom
    keypoints, angles = found.keypoints, found.angles
    if keypoints is not None:
        keypoints = keypoints.astype(np.float32)
        keypoints[..., :2] = (keypoints[..., :2] - shift[:, None, :2]) * zoom[:, None, :2]
    if angles is not None:  # stretching turns a box's sides, and lengthens each in its own way
        along = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        sides = np.stack([along, along[:, ::-1]], axis=1) * zoom[:, None, :2]
        sizes = (found.boxes[:, 2:] - found.boxes[:, :2]) * np.linalg.norm(sides, axis=2)
        boxes = corners((boxes[:, :2] + boxes[:, 2:]) / 2, sizes).astype(np.float32)
        angles = np.arctan2(sides[:, 0, 1], sides[:, 0, 0])
    classes = found.classes.astype(np.intp, copy=False)
    return Detections(boxes, found.scores, classes, found.masks, keypoints, angles)


def corners(centres: Array, sizes: Array) -> Array:
    half = sizes / 2
    return np.concatenate([centres - half, centres + half], axis=1)


def joined(parts: Sequence[Detections]) -> Detections:
    parts = [part for part in parts if len(part)] or [*parts[:1]] or [NOTHING]
    if len(parts) == 1:
        return parts[0]
    return Detections(*map(_concatenated, zip(*(part.as_kept() for part in parts))))


def _concatenated(arrays: Sequence[Any]) -> Any:
    if isinstance(arrays[0], BoxedMasks):
        return BoxedMasks([patch for each in arrays for patch in each.patches], arrays[0].shape)
    return None if arrays[0] is None else np.concatenate(arrays)


def sigmoid(x: Array) -> Array:
    y: Array = 1 / (1 + np.exp(-x))
    return y


def softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    y: Array = powers / powers.sum(axis=-1, keepdims=True)
    return y


def logit(probability: float) -> float:
    """Return the value below which no sigmoid, rounded to float32, is above `probability`."""
    lowered = probability - 1e-6
    return math.log(lowered / (1 - lowered)) if lowered > 0 else -math.inf
