"""Match an image's detections with its true objects, by COCO's rules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from jedic.apps.evaluation.scorecard import OVERLAPS, Matches
from jedic.apps.results import Detections, rle
from jedic.apps.results.boxed_masks import BoxedMasks
from jedic.apps.tasks.nms import prob_iou
from jedic.arrays import Array

_MOST, _MOST_POSES = 100, 20  # detections of a class that count in an image
_BODY_SHARE = 0.53  # of its box that a person covers in COCO, on average
_COCO_SIGMAS = np.array([26, *np.repeat([25, 35, 79, 72, 62, 107, 87, 89], 2)]) / 1e3


@dataclass(frozen=True, eq=False)
class TrueObjects:
    """What an image really shows. Each field has an entry for each object."""

    boxes: Array  # rows of left, top, right, bottom
    classes: Array
    crowds: Array  # true for a region in which detections count for nothing
    masks: Sequence[Any] | None = None  # run-length encoded
    keypoints: Array | None = None  # objects x points x (x, y, above 0 if labelled)
    angles: Array | None = None
    areas: Array | None = None  # which scale the distances between keypoints
    unmasked: Array | bool = False  # true where the mask is only the box, and so judges no other

    def mark(self, found: Detections, measure: str) -> dict[str, Matches]:
        """Match boxes, and masks and keypoints where both sides have them."""
        counted = _places(found.classes) < _MOST
        found = found if counted.all() else found[counted]
        marks = {measure: self._match(found, self._box_overlaps(found), self.crowds)}
        if self.masks is not None and (masks := found.boxed_masks) is not None:
            ignored = self.crowds | self.unmasked
            overlaps = self._mask_overlaps(found, masks, ignored)
            marks[f"mask {measure}"] = self._match(found, overlaps, ignored)
        if self.keypoints is not None and found.keypoints is not None:
            found = found[_places(found.classes) < _MOST_POSES]
            ignored = self.crowds | ~(self.keypoints[..., 2] > 0).any(axis=1)
            similarities = self._keypoint_similarities(found)
            marks[f"keypoint {measure}"] = self._match(found, similarities, ignored)
        return marks

    def _match(self, found: Detections, overlaps: Array, ignored: Array) -> Matches:
        """In turn, each takes the free object that it overlaps most, an ignored one last."""
        overlaps = np.where(found.classes[:, None] == self.classes, overlaps, 0)
        verdicts = np.full((len(found), len(OVERLAPS)), -1, np.int8)
        free = np.ones((len(OVERLAPS), len(ignored)), bool)
        for row in np.flatnonzero((overlaps >= OVERLAPS[0]).any(axis=1)):
            fitting = free & (overlaps[row] >= OVERLAPS[:, None])
            levels = np.flatnonzero(fitting.any(axis=1))
            merits = fitting[levels] * (overlaps[row] + ~ignored)
            taken = len(ignored) - 1 - merits[:, ::-1].argmax(axis=1)  # of equals, the last
            verdicts[row, levels] = ~ignored[taken]
            free[levels, taken] = self.crowds[taken]
        classes = found.classes.astype(np.int32)
        return Matches(self.classes[~ignored], classes, found.scores.copy(), verdicts)

    def _box_overlaps(self, found: Detections) -> Array:
        if found.angles is not None:
            angles = np.zeros(len(self.boxes)) if self.angles is None else self.angles
            return prob_iou(found.boxes[:, None], found.angles[:, None], self.boxes, angles)
        own, true = found.boxes.astype(float)[:, None], self.boxes
        sides = np.minimum(own[..., 2:], true[:, 2:]) - np.maximum(own[..., :2], true[:, :2])
        shared = sides.clip(min=0).prod(axis=2)
        union = _areas(own) + np.where(self.crowds, 0, _areas(true) - shared)
        return np.asarray(shared / np.maximum(union, 1e-12))

    def _mask_overlaps(self, found: Detections, masks: BoxedMasks, ignored: Array) -> Array:
        assert self.masks is not None
        overlaps = np.zeros((len(found), len(self.masks)))
        if len(rows := np.flatnonzero(np.isin(found.classes, self.classes))):
            overlaps[rows] = rle.overlaps(masks[rows].encoded(), self.masks, ignored)
        return overlaps

    def _keypoint_similarities(self, found: Detections) -> Array:
        """COCO's OKS. An object with no labelled point is near to all that lies around its box."""
        assert self.keypoints is not None and found.keypoints is not None
        if not len(self.keypoints):
            return np.zeros((len(found), 0))
        points, labelled = found.keypoints[:, None, :, :2], self.keypoints[..., 2] > 0
        start, end = self.boxes[:, None, :2], self.boxes[:, None, 2:]
        outside = points - points.clip(2 * start - end, 2 * end - start)
        has_any = np.asarray(labelled.any(axis=1, keepdims=True))
        offsets = np.where(has_any[..., None], points - self.keypoints[..., :2], outside)
        count = labelled.shape[1]
        sigmas = _COCO_SIGMAS if count == len(_COCO_SIGMAS) else 1 / count
        areas = _BODY_SHARE * _areas(self.boxes) if self.areas is None else self.areas
        errors = np.square(offsets).sum(axis=3) / (8 * np.square(sigmas) * (areas[:, None] + 1e-12))
        weights = labelled | ~has_any
        return np.asarray((np.exp(-errors) * weights).sum(axis=2) / weights.sum(axis=1))


def _areas(boxes: Array) -> Array:
    return np.asarray((boxes[..., 2:] - boxes[..., :2]).prod(axis=-1))


def _places(classes: Array) -> Array:
    """Return how many of the same class come before each."""
    order, places = np.argsort(classes, kind="stable"), np.empty(len(classes), int)
    places[order] = np.arange(len(classes)) - classes[order].searchsorted(classes[order])
    return places
