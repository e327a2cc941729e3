"""Values that a detector cannot have meant, each with the likely cure."""

from __future__ import annotations

import numpy as np

from jedic.apps.tasks.evidence import Tensors, are_scores, are_whole
from jedic.apps.tasks.task import BoxTable
from jedic.arrays import Array

_MANY = 50  # rows, from which what holds for all of them is no accident
_CONFIDENT = 0.25


def score_fault(table: BoxTable, rows: Tensors) -> str | None:
    """Judge the scores and classes, as the model gave them."""
    scores = np.hstack([rows[part] for part in ("objectness", "scores", "score") if part in rows])
    scores = scores[scores != -1] if "score" in rows else scores  # some exports pad with that
    if table.activation == "none" and not are_scores(scores):
        if scores.max() < -scores.min():
            cure = "They look like logits: try --app-option activation=sigmoid."
        elif "scores" in rows and rows["scores"].shape[1] == 1 and are_whole(rows["scores"]):
            cure = "They look like class numbers: try --app deepstream-yolo."
        else:
            cure = (
                "Some of those columns may be keypoints or mask weights: say which, as in "
                "--app-option columns=box,scores,keypoints:5x3."
            )
        return f"the scores run from {scores.min():.3g} to {scores.max():.3g}, not 0 to 1. {cure}"
    if table.activation != "none" and len(scores) >= _MANY and scores.any() and are_scores(scores):
        return (
            f"the scores lie between 0 and 1 before their {table.activation}. "
            "Try --app-option activation=none."
        )
    if table.activation == "softmax" and len(scores) >= _MANY and _lacks_no_object(scores):
        return 'the last class does not act as "no object". Try --app-option activation=sigmoid.'
    if "class" in rows and not are_whole(rows["class"]):
        return (
            "the classes are not whole numbers. That column may be a score: try --app rtdetr or "
            "yolov5, or give the order with --app-option columns=..."
        )
    return None


def box_fault(table: BoxTable, boxes: Array, scores: Array, side: int) -> str | None:
    """Judge boxes that were decoded to corners in the pixels of an input of this `side`."""
    sizes = boxes[:, 2:] - boxes[:, :2]
    is_spread = len(boxes) >= _MANY and np.ptp(boxes[:, :2] + sizes / 2) > side / 2
    if table.box_form == "centre" and is_spread and np.mean((boxes[:, :2] < 0) & (sizes > 0)) == 1:
        return "every box sticks out at the top left. Try --app-option box_form=corners."
    if (scores > _CONFIDENT).any():
        boxes, sizes = boxes[scores > _CONFIDENT], sizes[scores > _CONFIDENT]
    if not boxes.any():
        return None
    if table.units != "pixels" and np.mean(~(np.abs(sizes) < 8 * side).all(axis=1)) >= 0.5:
        return "the boxes are far larger than the image. Try --app-option units=pixels."
    if table.units == "pixels" and ((np.abs(sizes) <= 1).all() or (np.abs(boxes) < 4).all()):
        return (
            "all boxes are about a pixel wide. Try --app-option units=fractions, or units=cells "
            "for a YOLOX."
        )
    if np.mean((sizes < 0).any(axis=1)) >= 0.5:
        cure = "box_form=centre" if table.box_form.startswith("corners") else "units=cells"
        return f"the boxes are inverted, with negative sizes. Try --app-option {cure}."
    return None


def _lacks_no_object(logits: Array) -> bool:
    """Most queries find nothing. A softmax says so by its last class, sigmoids by low logits."""
    return bool(np.mean((logits.max(axis=-1) < 0) & (logits.max(axis=-1) > logits[..., -1])) > 0.5)
