"""Recognise the YOLOs that come as ONNX files, and give every candidate before NMS."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np
from msgspec.structs import replace

from jedic.apps.tasks.evidence import DETECTING, Signature, are_corners, are_scores, are_whole
from jedic.apps.tasks.preprocessing import UNIT
from jedic.apps.tasks.task import BoxTable, Reading

LETTERBOXED = {**UNIT, "resize": "letterbox"}
BEFORE_NMS = BoxTable(nms=0.45)
MOST_MASKS = 300  # each is as large as the image

_YOLOXS = {**UNIT, "resize": "letterbox-corner", "channels": "bgr", "scale": 1.0}


def table(model: Signature) -> list[Reading]:
    """Any export, described by options alone."""
    return [Reading(BEFORE_NMS, {"resize": "letterbox"})]


def yolov5(model: Signature) -> list[Reading]:
    """YOLOv5, v6 and v7, with masks or landmarks if they have any."""
    decoder = _with_objectness(model)
    first, *rest = model.shapes  # older exports give the raw heads as well
    rows, transposed = first[1 + decoder.transposed], decoder.transposed
    is_evident = all(len(shape) == 5 for shape in rest) or bool(prototypes(model))
    if rows % 3 or not model.grid_strides(rows // 3):
        # YOLOv6 has YOLOX's shape. Its boxes are in pixels, and its objectness is always 1.
        is_yolox = model.outputs[0].name == "output" and not _is_always_an_object(model, transposed)
        is_evident = _has_row_per_cell(model, transposed) and not is_yolox
        is_evident &= _units(model, transposed) != "cells"
    return [Reading(decoder, LETTERBOXED, is_evident and _may_have_objectness(model, transposed))]


def yolox(model: Signature) -> list[Reading]:
    """Rows like YOLOv5's, but with boxes relative to their cells, unless the model decodes them."""
    transposed = (decoder := _with_objectness(model)).transposed
    is_evident = _has_row_per_cell(model, transposed) and _may_have_objectness(model, transposed)
    is_evident &= not _is_always_an_object(model, transposed)
    decoder = replace(decoder, units=_units(model, transposed) or "cells")
    return [Reading(decoder, _YOLOXS, is_evident)]


def yolov8(model: Signature) -> list[Reading]:
    """YOLOv8, v9, 11 and their kin, in any of their tasks."""
    (first, *rest), evidence = model.shapes, model.evidence
    transposed = len(first) != 3 or not _is_turned(model, transposed=False, objectness=False)
    columns, rows = (0, 0, *first)[-2:][:: 1 if transposed else -1]
    if len(first) != 3 or not (4 < columns < rows or model.grid_strides(rows)):
        raise model.mismatch("a first output of batch x (4 + classes) x boxes")
    is_evident = columns > 4 and _has_objectness(model, columns) is not True
    is_evident &= not rest or bool(prototypes(model))
    if evidence.task:
        is_named = columns == 4 + evidence.classes + extras(model)[1] < rows
        is_evident &= evidence.task in DETECTING and not evidence.is_rtdetr
        is_evident &= is_named or (bool(model.grid_strides(rows)) and not has_final_rows(model))
    else:
        is_evident &= bool(model.grid_strides(rows))
    # An export that was cut before its own selection has made corners for that already.
    is_corners = evidence.is_final and evidence.task != "obb"
    decoder = _candidates(model, "box", transposed)
    decoder = replace(decoder, box_form="corners" if is_corners else "centre")
    return [Reading(decoder, LETTERBOXED, is_evident)]


def deepstream_yolo(model: Signature) -> list[Reading]:
    """DeepStream-Yolo's exports: each candidate with its best class."""
    names, shapes = [x.name for x in model.outputs], [shape[2:] for shape in model.shapes]
    if len(names) == 3:  # the older form, whose boxes are as each model had them
        is_corners = (rows := model.probed_rows()) is not None and are_corners(rows)
        decoder = replace(BEFORE_NMS, columns="box/score/class")
        decoder = replace(decoder, box_form="corners" if is_corners else "centre")
        is_evident = names == ["boxes", "scores", "classes"] and shapes == [(4,), (1,), (1,)]
        return [Reading(decoder, LETTERBOXED, is_evident)]
    is_evident = shapes == [(6,)] and not model.evidence.task
    if is_evident and model.has_every_candidate(model.shapes[0][1]):
        is_evident = model.probed_rows() is None or gives_corners_and_class(model)
    else:
        is_evident = is_evident and names == ["output"] and gives_corners_and_class(model)
    decoder = replace(BEFORE_NMS, columns="box,score,class", box_form="corners")
    return [Reading(decoder, LETTERBOXED, is_evident)]


def darknet_onnx(model: Signature) -> list[Reading]:
    """`confs` and `boxes`, from darknet's own ONNX export and from pytorch-YOLOv4's."""
    shapes = model.shapes_by_name
    columns = "box/scores" if model.outputs[0].name == "boxes" else "scores/box"
    decoder = replace(BEFORE_NMS, columns=columns, box_form="corners", units="fractions")
    is_evident = shapes.keys() == {"confs", "boxes"} and shapes["boxes"][-1:] == (4,)
    return [Reading(decoder, UNIT, is_evident)]


def extras(model: Signature, spare: int = 0) -> tuple[str, int]:
    """Return the columns that Ultralytics' tasks add after the scores, and their number."""
    task, shape = model.evidence.task, model.evidence.keypoints
    if weights := prototypes(model):
        return f",mask:{weights}/prototypes", weights
    if task == "obb":
        return ",angle", 1
    if not shape and task == "pose" and spare > 0:
        shape = (spare // 2, 2) if spare % 3 else (spare // 3, 3)
    return (",keypoints:{}x{}".format(*shape), math.prod(shape)) if shape else ("", 0)


def prototypes(model: Signature) -> int:
    """Return how many the second output holds, if that is what it is."""
    shapes, layout = model.shapes, model.layout
    if [len(shape) for shape in shapes] != [3, 4] or layout is None:
        return 0
    quarter = layout.height // 4, layout.width // 4
    if shapes[1][2:] != quarter == shapes[1][1:3]:
        return shapes[1][3]
    return shapes[1][1] if shapes[1][2:] == quarter or model.evidence.task == "segment" else 0


def has_final_rows(model: Signature) -> bool:
    """Tell whether the one table has the width of a box, its score, its class and the extras."""
    first, *rest = model.shapes
    is_alone = len(first) == 3 and (not rest or bool(prototypes(model)))
    return is_alone and first[2] == 6 + extras(model, first[2] - 6)[1]


def gives_corners_and_class(model: Signature) -> bool:
    rows = model.probed_rows()
    return (
        rows is not None and are_corners(rows) and are_scores(rows[:, 4]) and are_whole(rows[:, 5])
    )


def _with_objectness(model: Signature) -> BoxTable:
    first = model.shapes[0]
    transposed = len(first) == 3 and _is_turned(model, transposed=True, objectness=True)
    columns, rows = (0, 0, *first)[-2:][:: 1 if transposed else -1]
    if len(first) != 3 or columns <= 5 or (columns >= rows and not prototypes(model)):
        raise model.mismatch("a first output of batch x boxes x (5 + classes)")
    return _candidates(model, "box,objectness", transposed)


def _is_turned(model: Signature, *, transposed: bool, objectness: bool) -> bool:
    """Tell whether a table lies the other way than its family's do. Its columns must show that."""
    columns, rows = model.shapes[0][1:][:: 1 if transposed else -1]
    is_known = _has_objectness(model, columns) is objectness
    return is_known and columns < rows and model.has_every_candidate(rows)


def _has_objectness(model: Signature, columns: int) -> bool | None:
    """Go by the number of names, or by the parts that the graph joins. None if neither tells."""
    if model.evidence.classes and (model.evidence.task != "pose" or model.evidence.keypoints):
        spare = columns - 4 - model.evidence.classes - extras(model)[1]
        if spare in (0, 1) and not (model.evidence.task and has_final_rows(model)):
            return bool(spare)
    widths, endings = zip((0, ""), *model.runs(columns), *[(0, "")] * 2)
    if widths[1] == 4 and widths[2] > 1 and endings[2] == "Sigmoid" and _has_one_anchor(model):
        return False
    return True if widths[1:3] == (4, 1) and endings[3] == "Sigmoid" else None


def _has_one_anchor(model: Signature) -> bool:
    return bool(model.grid_strides(max(model.shapes[0][1:])))


def _may_have_objectness(model: Signature, transposed: bool) -> bool:
    evidence, columns = model.evidence, model.shapes[0][2 - transposed]
    if evidence.is_rtdetr or (evidence.task and has_final_rows(model)):
        return False
    if _has_objectness(model, columns) is False:
        return False
    # With six columns, the last is one class's score or else the number of a class.
    if transposed or columns != 6 or (rows := model.probed_rows()) is None:
        return True
    is_sure_score = (rows[:, 5] > 0.5).all() and are_scores(rows[:, 5])
    return not gives_corners_and_class(model) or bool(is_sure_score)


def _candidates(model: Signature, start: str, transposed: bool) -> BoxTable:
    """Return the table whose rows begin with `start`, and go on to each class's score."""
    columns, before = model.shapes[0][2 - transposed], 4 + start.count(",")
    left, classes = columns - before, model.evidence.classes
    rest = f"scores{extras(model, left - (classes or left))[0]}"
    sigmoids = _sigmoid_columns(model, columns) - (before - 4)
    if rest == "scores" and left not in (classes or 80, sigmoids):
        rest = _sort_columns(model, before, transposed, sigmoids)
    decoder = replace(BEFORE_NMS, columns=f"{start},{rest}", transposed=transposed)
    decoder = replace(decoder, best_class=rest != "scores")
    return replace(decoder, max_detections=MOST_MASKS) if "mask" in rest else decoder


def _sigmoid_columns(model: Signature, columns: int) -> int:
    """Count those that end in a Sigmoid, from the box on."""
    end = 0
    for width, ending in model.runs(columns):
        if end >= 4 and ending != "Sigmoid":
            break
        end += width
    return max(end - 4, 0)


def _sort_columns(model: Signature, start: int, transposed: bool, sigmoids: int) -> str:
    """Tell scores from keypoints and angles by their values, where no metadata does."""
    if (rows := model.probed_rows(transposed=transposed)) is None:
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


def _has_row_per_cell(model: Signature, transposed: bool) -> bool:
    return len(model.outputs) == 1 and bool(model.grid_strides(model.shapes[0][1 + transposed]))


def _is_always_an_object(model: Signature, transposed: bool) -> bool:
    rows, count = model.probed_rows(transposed=transposed), model.shapes[0][1 + transposed]
    return rows is not None and len(rows) == count and bool((rows[:, 4] == 1).all())


def _units(model: Signature, transposed: bool) -> Any:
    """Sizes in cells are logarithms: small, and often negative."""
    if model.layout is None or (rows := model.probed_rows(transposed=transposed)) is None:
        return None
    sizes, side = rows[:, 2:4], max(model.layout.height, model.layout.width)
    return "pixels" if sizes.min() >= 0 and sizes.max() > np.log(side) else "cells"
