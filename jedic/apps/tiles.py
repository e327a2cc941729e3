"""Find small objects in a large frame: cut it into overlapping tiles, and merge what they show."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Hashable, Sequence

import numpy as np

from jedic.apps.results import Detections
from jedic.apps.results.boxed_masks import BoxedMasks, Patch, union
from jedic.apps.results.detections import outlines
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.detector import Detector, joined
from jedic.apps.tasks.nms import neighbours
from jedic.arrays import Array
from jedic.disjoint_sets import DisjointSets
from jedic.errors import InputError
from jedic.limits import width_and_height
from jedic.runtime.frames import Region

_OVERLAP = 0.2  # of a tile's side, at least
_SAME = 0.5  # the IoU above which two views show one object, within the part that both see
_NEAR = 0.02  # of a view's side: a box that ends so near its edge may have been cut by it
_LARGE = 0.15  # of a frame's longer side: what COCO calls large, which the whole frame shows well
_PART = 0.8  # of a box's area
_SMALLEST = 16


def tile_size(app: Application, given: bool | str | Sequence[int] | None) -> tuple[int, int] | None:
    """Return the width and height that `tile` asks for. By default, those of the model's input."""
    if given is None or given is False:
        return None
    if app.kind != "detection":
        raise InputError("--tile needs boxes to merge, and this is no detector.", "Leave it out.")
    if given is True:
        return app.layout.width, app.layout.height
    size = width_and_height(given)
    if size is None or min(size) < _SMALLEST:
        raise InputError(
            f"--tile cannot be {given!r}.",
            f"Give a width and height from {_SMALLEST}, like 640x640, or nothing for the model's.",
        )
    return size


def tiles_of(width: int, height: int, size: tuple[int, int]) -> list[Region]:
    """Spread them evenly from edge to edge. A frame that fits in one needs none."""
    tile_width, tile_height = min(size[0], width), min(size[1], height)
    if (tile_width, tile_height) == (width, height):
        return []
    columns, rows = _starts(width, tile_width), _starts(height, tile_height)
    return [Region(tile_width, tile_height, x, y) for y in rows for x in columns]


def _starts(length: int, side: int) -> list[int]:
    steps = math.ceil((length - side) / (side * (1 - _OVERLAP)))
    return [(length - side) * step // max(steps, 1) for step in range(steps + 1)]


def merge(app: Detector, views: Sequence[Region], results: Sequence[Detections]) -> Detections:
    """Return each object once. The first view is the whole frame.

    An object that some view shows whole is taken from the surest such view. One that every view
    cuts is put together from its pieces, unless they look like parts of something else.
    """
    shape = views[0].height, views[0].width
    found = joined([_moved(each, view, shape) for each, view in zip(results, views)])
    if not len(found):
        return results[0]
    windows = np.array([(x.x, x.y, x.x + x.width, x.y + x.height) for x in views], np.float32)
    view = np.arange(len(views)).repeat([*map(len, results)])
    points = outlines(found)
    boxes = np.hstack([points.min(axis=1), points.max(axis=1)])
    # Within its inner part, a view cuts nothing. Nor does it at the frame's own edges.
    margins = _NEAR * np.tile(windows[:, 2:] - windows[:, :2], 2) * (1, 1, -1, -1)
    inner = np.where(windows == windows[0], (-np.inf, -np.inf, np.inf, np.inf), windows + margins)
    is_whole = _within(boxes, inner[view])

    whole, cut = [], []
    for group in _same_objects(boxes, found.classes, windows, view):
        group = group[np.argsort(-found.scores[group], kind="stable")]
        if is_whole[group].any():
            whole.append(group[is_whole[group]][:1])
        # A piece that another tile sees whole, and does not report, was misread for being cut.
        elif len(group) > 1 or not _within(boxes[group[0]], inner[1:]).any():
            cut.append(group)
    known = np.array(whole, np.intp).ravel()
    cut = [x for x in cut if _is_credible(boxes, found.scores, x, known, max(shape))]
    return app.suppressed(_assembled(found, whole + cut))


def _moved(found: Detections, view: Region, shape: tuple[int, int]) -> Detections:
    x, y, masks = int(view.x), int(view.y), found.boxed_masks
    if masks is not None:
        masks = BoxedMasks([Patch(x + p.left, y + p.top, p.pixels) for p in masks.patches], shape)
    return Detections(
        found.boxes + np.array([x, y, x, y], np.float32),
        found.scores,
        found.classes,
        masks,
        None if found.keypoints is None else found.keypoints + np.array([x, y, 0], np.float32),
        found.angles,
    )


def _within(boxes: Array, windows: Array) -> Array:
    is_inside = (boxes[..., :2] >= windows[:, :2]) & (boxes[..., 2:] <= windows[:, 2:])
    return np.asarray(is_inside.all(axis=1))


def _same_objects(boxes: Array, classes: Array, windows: Array, view: Array) -> list[Array]:
    """Join the likeliest pairs first, and never two boxes of one view, which NMS has told apart."""
    first, second = neighbours(boxes, classes, 0)
    shared = _intersection(windows[view[first]], windows[view[second]])
    a, b = (_intersection(boxes[each], shared) for each in (first, second))
    common = _area(_intersection(a, b))
    overlap = common / np.maximum(_area(a) + _area(b) - common, 1e-9)
    likely = np.flatnonzero(overlap > _SAME)
    likely = likely[np.argsort(-overlap[likely], kind="stable")]

    sets = DisjointSets()
    seen_by: dict[Hashable, set[int]] = {index: {each} for index, each in enumerate(view.tolist())}
    for pair in zip(first[likely].tolist(), second[likely].tolist()):
        one, other = map(sets.find, pair)
        if seen_by[one].isdisjoint(seen_by[other]):
            sets.merge(one, other)
            seen_by[one] |= seen_by[other]
    groups = defaultdict(list)
    for index in range(len(boxes)):
        groups[sets.find(index)].append(index)
    return [*map(np.array, groups.values())]


def _is_credible(boxes: Array, scores: Array, pieces: Array, whole: Array, side: int) -> bool:
    """A tile takes a wing for a dog. Such finds are large, or lie in an object that is surer."""
    box = _around(boxes[pieces])[None]
    surer, area = boxes[whole[scores[whole] > scores[pieces[0]]]], _area(box)[0]
    is_part = _area(_intersection(surer, box)) > _PART * area
    return bool(area < (_LARGE * side) ** 2 and not is_part.any())


def _around(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def _intersection(a: Array, b: Array) -> Array:
    return np.hstack([np.maximum(a[:, :2], b[:, :2]), np.minimum(a[:, 2:], b[:, 2:])])


def _area(boxes: Array) -> Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).clip(min=0).prod(axis=1))


def _assembled(found: Detections, objects: Sequence[Array]) -> Detections:
    """Each object is its pieces, best first. Rotated boxes have no union, so the best stands."""
    best = found[np.array([pieces[0] for pieces in objects], np.intp)]
    masks = found.boxed_masks
    for index, pieces in enumerate(objects):
        if len(pieces) > 1 and found.angles is None:
            best.boxes[index] = _around(found.boxes[pieces])
        if found.keypoints is not None and best.keypoints is not None:
            points = found.keypoints[pieces]
            best.keypoints[index] = points[points[..., 2].argmax(axis=0), range(points.shape[1])]
    if masks is None:
        return best
    return best.with_masks(BoxedMasks([union(masks[x].patches) for x in objects], masks.shape))
