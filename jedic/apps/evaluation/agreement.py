"""How well a result agrees with another for the same image, in the task's own terms."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import numpy as np

from jedic.apps.evaluation.objects import TrueObjects
from jedic.apps.evaluation.scorecard import Marks, Mean, MeanIou
from jedic.apps.results import DepthMap, Detections, Features, Mask, Ranking
from jedic.apps.results.detections import CONFIDENT, SEEN
from jedic.arrays import Array

Truth = Callable[[Any], Marks]

_MOST_TRUE, _MOST_FOUND = 100, 300  # detections in an image, best first
_PLANE_SIDE = 160  # samples: enough to judge a plane by, and few enough to keep


def as_truth(result: Any) -> Truth | None:
    """Return a function that marks others against `result`, or None if its kind has no measure.

    Each measure is 1 for the same result. The function keeps only the little that it needs.
    """
    if isinstance(result, Detections):
        return partial(_mark_detections, _confident(result))
    if isinstance(result, Ranking):
        return partial(_mark_ranking, int(result.classes[0]))
    if isinstance(result, Mask):
        return partial(_mark_mask, _thinned(result.classes))
    if isinstance(result, DepthMap):
        return partial(_mark_depth, _thinned(result.values))
    if isinstance(result, Features):
        return partial(_mark_features, result)
    return None


def _confident(found: Detections) -> TrueObjects:
    sure = _solid(found[: min(np.count_nonzero(found.scores >= CONFIDENT), _MOST_TRUE)])
    return TrueObjects(
        sure.boxes.astype(float),
        sure.classes,
        np.zeros(len(sure), bool),
        None if (masks := sure.boxed_masks) is None else masks.encoded(),
        None if sure.keypoints is None else sure.keypoints - (0, 0, SEEN),
        sure.angles,
    )


def _solid(found: Detections) -> Detections:
    """Leave out what is empty, since that overlaps nothing, not even itself."""
    is_solid = np.ptp(found.boxes.reshape(-1, 2, 2), axis=1).min(axis=1) >= 1
    if (masks := found.boxed_masks) is not None:
        is_solid &= np.array([patch.pixels.any() for patch in masks.patches], bool)
    return found if is_solid.all() else found[is_solid]


def _mark_detections(truth: TrueObjects, found: Detections) -> Marks:
    return truth.mark(_solid(found[:_MOST_FOUND]), "agreement")


def _mark_ranking(best: int, ranking: Ranking) -> Marks:
    return {"top-1 agreement": Mean(ranking.classes[0] == best)}


def _mark_mask(truth: Array, mask: Mask) -> Marks:
    return {"mIoU": MeanIou.of(truth, _thinned(mask.classes))}


def _mark_depth(truth: Array, depth: DepthMap) -> Marks:
    error = np.abs(_thinned(depth.values) - truth).sum() / (np.abs(truth).sum() or 1)
    return {"depth agreement": Mean(max(1 - error, 0))}


def _mark_features(truth: Features, features: Features) -> Marks:
    """Go by the worst output, so that a small one cannot hide behind a large one."""
    pairs = ((array, features.arrays[name]) for name, array in truth.arrays.items())
    return {"cosine": Mean(min(_cosine(*pair) for pair in pairs))}


def _cosine(first: Array, second: Array) -> float:
    if np.array_equal(first, second):
        return 1.0
    if first.shape != second.shape:
        return 0.0
    first, second = first.astype(float).ravel(), second.astype(float).ravel()
    with np.errstate(invalid="ignore"):
        return float(np.nan_to_num(first @ second / np.sqrt((first @ first) * (second @ second))))


def _thinned(plane: Array) -> Array:
    step = -(-max(plane.shape) // _PLANE_SIDE)
    return plane[::step, ::step].copy()
