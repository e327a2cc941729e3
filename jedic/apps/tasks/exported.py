"""The tables of the YOLOs that come as ONNX files, and of detectors with their NMS inside."""

from __future__ import annotations

import math
import re
from typing import Any, ClassVar, Mapping

import numpy as np

from jedic.apps.tasks.application import Signature
from jedic.apps.tasks.detr import RtDetr, final_columns
from jedic.apps.tasks.evidence import DETECTING, are_corners, are_scores, are_whole, probed_rows
from jedic.apps.tasks.table import TableDetector, grid_strides

_MOST_MASKS = 300  # each is as large as the image


class Table(TableDetector):
    """Any export, described by options alone."""

    defaults: ClassVar[Mapping[str, Any]] = {"resize": "letterbox", "nms": 0.45}


class YoloV5(Table):
    """YOLOv5, v6 and v7, with masks or landmarks if they have any."""

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        first, *rest = model.shapes  # older exports give the raw heads as well
        if not _has_objectness(model) or (any(len(s) != 5 for s in rest) and not _masks(model)):
            return False
        if first[1] % 3 == 0 and grid_strides(model, first[1] // 3):
            return _may_be_scores(model)
        # YOLOv6 has YOLOX's shape. Its boxes are in pixels, and its objectness is always 1.
        is_yolox = model.outputs[0].name == "output" and not _is_always_an_object(model)
        return _has_row_per_cell(model) and not is_yolox and _units(model) != "cells"

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        return {**super().defaults_for(model), **_candidates(model, "box,objectness", False)}

    def setup(self) -> None:
        shape = self.model.shapes[0]
        if len(shape) != 3 or not shape[2] > 5 or (shape[2] >= shape[1] and not _masks(self.model)):
            raise self.mismatch("a first output of batch x boxes x (5 + classes)")
        super().setup()


class YoloX(YoloV5):
    """Rows like YOLOv5's, but with boxes relative to their cells, unless `units=pixels`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resize": "letterbox-corner",
        "channels": "bgr",
        "scale": 1.0,
    }

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        return _has_row_per_cell(model) and not _is_always_an_object(model)

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        return {**super().defaults_for(model), "units": _units(model) or "cells"}


class YoloV8(Table):
    """YOLOv8, v9, 11 and their kin, in any of their tasks."""

    defaults: ClassVar[Mapping[str, Any]] = {"transposed": True}

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        first, *rest = model.shapes
        if len(first) != 3 or first[1] <= 4 or (rest and not _masks(model)):
            return False
        if "task" not in model.facts:
            return bool(grid_strides(model, first[2])) and not RtDetr.recognises(model)
        is_named = first[1] == 4 + model.facts.get("classes", 0) + _extras(model)[1] < first[2]
        is_final = EndToEnd.recognises(model) or RtDetr.recognises(model)
        fits = is_named or (bool(grid_strides(model, first[2])) and not is_final)
        return model.facts["task"] in DETECTING and fits

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        # An export that was cut before its own selection has made corners for that already.
        is_corners = model.facts.get("is_final") and model.facts.get("task") != "obb"
        form = {"box_form": "corners" if is_corners else "centre"}
        return {**super().defaults_for(model), **_candidates(model, "box", True), **form}

    def setup(self) -> None:
        shape = self.model.shapes[0]
        if len(shape) != 3 or not (4 < shape[1] < shape[2] or grid_strides(self.model, shape[2])):
            raise self.mismatch("a first output of batch x (4 + classes) x boxes")
        super().setup()


class DeepStreamYolo(Table):
    """DeepStream-Yolo's exports: each candidate with its best class, before NMS."""

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        if [tensor.name for tensor in model.outputs] == ["boxes", "scores", "classes"]:
            return [shape[2:] for shape in model.shapes] == [(4,), (1,), (1,)]
        if [shape[2:] for shape in model.shapes] != [(6,)] or "task" in model.facts:
            return False
        if _has_every_candidate(model):
            return probed_rows(model) is None or _gives_corners_and_class(model)
        return model.outputs[0].name == "output" and _gives_corners_and_class(model)

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        own = {"columns": "box,score,class", "box_form": "corners"}
        if len(model.outputs) == 3:  # the older form, whose boxes are as each model had them
            is_corners = (rows := probed_rows(model)) is not None and are_corners(rows)
            own = {"columns": "box/score/class", "box_form": "corners" if is_corners else "centre"}
        return {**super().defaults_for(model), **own}


class DarknetOnnx(Table):
    """`confs` and `boxes`, from darknet's own ONNX export and from pytorch-YOLOv4's."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "resize": "stretch",
        "box_form": "corners",
        "units": "fractions",
    }

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        shapes = model.shapes_by_name
        return shapes.keys() == {"confs", "boxes"} and shapes["boxes"][-1:] == (4,)

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        columns = "box/scores" if model.outputs[0].name == "boxes" else "scores/box"
        return {**super().defaults_for(model), "columns": columns}


class EndToEnd(TableDetector):
    """Models that give final boxes in the input's pixels: YOLOv10 and 26, and any with NMS."""

    defaults: ClassVar[Mapping[str, Any]] = {"resize": "letterbox", "box_form": "corners"}

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        # Many other models have one output of those shapes.
        columns = _final_columns(model)
        if not columns.startswith("box,score,class"):
            is_indexed = columns.startswith("image") and model.shapes[0][0] == 0
            return columns.startswith("count") or is_indexed
        if "task" in model.facts or _masks(model):
            return not RtDetr.recognises(model)
        is_named = model.outputs[0].name == "output0" and not _has_every_candidate(model)
        return is_named and _gives_corners_and_class(model) and not RtDetr.recognises(model)

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        columns = _final_columns(model)
        own: dict[str, Any] = {"columns": columns}
        if "angle" in columns:
            own["box_form"] = "centre"
        if "mask" in columns:
            own["max_detections"] = _MOST_MASKS
        if "task" not in model.facts and _has_every_candidate(model):
            own["nms"] = Table.defaults["nms"]  # no NMS can have run
        return {**super().defaults_for(model), **own}

    def setup(self) -> None:
        if not self.options["columns"]:
            raise self.mismatch(
                "outputs of count, boxes, scores and classes (with or without the count), or one "
                "of batch x boxes x 6, or of boxes x 7"
            )
        super().setup()


def _final_columns(model: Signature) -> str:
    """Return the columns of a model with NMS inside, or nothing if it has none of these forms."""
    first, *rest = model.shapes
    if rest and not _masks(model):
        return final_columns(model)
    if first[1:] == (7,):
        return "image,box,class,score"  # YOLOv7's --end2end
    extras, width = _extras(model, first[-1] - 6 if first else 0)
    return f"box,score,class{extras}" if first[2:] == (6 + width,) else ""


def _candidates(model: Signature, start: str, transposed: bool) -> dict[str, Any]:
    """Return the options for rows that begin with `start`, and go on to each class's score."""
    first, before = model.shapes[0], 4 + start.count(",")
    left = first[2 - transposed] - before if len(first) == 3 else 0
    classes = model.facts.get("classes")
    rest = f"scores{_extras(model, left - (classes or left))[0]}"
    sigmoids = model.facts.get("sigmoids", 0) - (before - 4)
    if rest == "scores" and left not in (classes or 80, sigmoids):
        rest = _sort_columns(model, before, transposed, sigmoids)
    options: dict[str, Any] = {"columns": f"{start},{rest}", "best_class": rest != "scores"}
    return {**options, "max_detections": _MOST_MASKS} if "mask" in rest else options


def _extras(model: Signature, spare: int = 0) -> tuple[str, int]:
    """Return the columns that Ultralytics' tasks add after the scores, and their number."""
    task, shape = model.facts.get("task"), model.facts.get("keypoints")
    if weights := _masks(model):
        return f",mask:{weights}/prototypes", weights
    if task == "obb":
        return ",angle", 1
    if not shape and task == "pose" and spare > 0:
        shape = (spare // 2, 2) if spare % 3 else (spare // 3, 3)
    return (",keypoints:{}x{}".format(*shape), math.prod(shape)) if shape else ("", 0)


def _sort_columns(model: Signature, start: int, transposed: bool, sigmoids: int) -> str:
    """Tell scores from keypoints and angles by their values, where no metadata does."""
    if (rows := probed_rows(model, transposed=transposed)) is None:
        return "scores"
    if sigmoids > 0 and rows.shape[1] == start + sigmoids + 1:
        return "scores,angle"
    kinds = "".join(  # a score, pixels, or neither
        "s" if are_scores(column) else "p" if column.max() > math.pi else "?"
        for column in rows.T[start:]
    )
    for point in ("pps", "pp"):
        if match := re.fullmatch(f"(s*)((?:{point})+)(s*)", kinds):
            points = f"keypoints:{len(match[2]) // len(point)}x{len(point)}"
            if bool(match[1]) != bool(match[3]):
                return f"scores,{points}" if match[1] else f"{points},scores"
    return "scores,angle" if transposed and re.fullmatch(r"s+\?", kinds) else "scores"


def _masks(model: Signature) -> int:
    """Return how many prototypes the second output holds, if that is what it is."""
    shapes, layout = model.shapes, model.layout
    if [len(shape) for shape in shapes] != [3, 4] or layout is None:
        return 0
    is_quarter = shapes[1][2:] == (layout.height // 4, layout.width // 4)
    return shapes[1][1] if is_quarter or model.facts.get("task") == "segment" else 0


def _has_objectness(model: Signature) -> bool:
    """Tell whether the first output may be rows of a box, objectness and scores."""
    first = model.shapes[0]
    if len(first) != 3 or first[2] <= 5 or model.facts.get("is_rtdetr"):
        return False
    return "task" not in model.facts or not EndToEnd.recognises(model)


def _has_row_per_cell(model: Signature) -> bool:
    fits = len(model.outputs) == 1 and _has_objectness(model)
    return fits and bool(grid_strides(model, model.shapes[0][1])) and _may_be_scores(model)


def _has_every_candidate(model: Signature) -> bool:
    rows = model.shapes[0][1] if len(model.shapes[0]) == 3 else 0
    return any(rows % n == 0 and grid_strides(model, rows // n) for n in (1, 3))


def _may_be_scores(model: Signature) -> bool:
    """With six columns, the last is one class's score or else the number of a class."""
    if model.shapes[0][2] != 6 or (rows := probed_rows(model)) is None:
        return True
    return not _gives_corners_and_class(model) or bool(
        (rows[:, 5] > 0.5).all() and are_scores(rows[:, 5])
    )


def _gives_corners_and_class(model: Signature) -> bool:
    rows = probed_rows(model)
    return (
        rows is not None and are_corners(rows) and are_scores(rows[:, 4]) and are_whole(rows[:, 5])
    )


def _is_always_an_object(model: Signature) -> bool:
    rows = probed_rows(model)
    return rows is not None and len(rows) == model.shapes[0][1] and bool((rows[:, 4] == 1).all())


def _units(model: Signature) -> str | None:
    """Sizes in cells are logarithms: small, and often negative."""
    if model.layout is None or (rows := probed_rows(model)) is None or rows.shape[1] < 4:
        return None
    sizes, side = rows[:, 2:4], max(model.layout.height, model.layout.width)
    return "pixels" if sizes.min() >= 0 and sizes.max() > np.log(side) else "cells"
