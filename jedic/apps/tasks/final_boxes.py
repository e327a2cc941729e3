"""Recognise detectors that have chosen their boxes themselves, in whichever order of columns."""

from __future__ import annotations

import re
from itertools import permutations
from typing import Sequence

import numpy as np
from msgspec.structs import replace

from jedic.apps.tasks.evidence import INDEX, Signature, are_scores, are_whole
from jedic.apps.tasks.exported import (
    BEFORE_NMS,
    LETTERBOXED,
    MOST_MASKS,
    extras,
    gives_corners_and_class,
    has_final_rows,
    prototypes,
)
from jedic.apps.tasks.task import BoxTable, Reading

FINAL = BoxTable(box_form="corners")

_USUAL, _PADDLES = "box,score,class", "class,score,box"
_OF_SIX = (_USUAL, "box,class,score", _PADDLES)
_OF_SEVEN = ("image,box,class,score", "image,box,score,class")  # YOLOv7's and YOLO-NAS's


def end2end(model: Signature) -> list[Reading]:
    """YOLOv10 and 26, and any YOLO with NMS inside. By name, it takes the other forms too."""
    first, *rest = model.shapes
    if has_final_rows(model):
        return _of_one_table(model)
    if rest:
        columns = in_separate_outputs(model)
        is_evident = len(rest) == 3  # with a count. Many other models have three such outputs
    else:
        columns = _fitting(model, _OF_SEVEN) if first[1:] == (7,) else []
        is_evident = first[:1] == (0,)
    if columns:
        return [Reading(replace(FINAL, columns=x), LETTERBOXED, is_evident) for x in columns]
    decoders = [*_of_mmdeploy(model), *_of_paddle(model)] or [replace(FINAL, columns="")]
    return [Reading(decoder, LETTERBOXED) for decoder in decoders]


def mmdeploy(model: Signature) -> list[Reading]:
    """`dets` and `labels`. Its models differ in their pre-processing."""
    if not (decoders := _of_mmdeploy(model)):
        raise model.mismatch("outputs of batch x boxes x 5, and of their labels")
    is_evident = len(model.outputs) == 2 or model.has_mask_planes
    return [Reading(decoder, {"resize": "letterbox-corner"}, is_evident) for decoder in decoders]


def paddle(model: Signature) -> list[Reading]:
    """PaddleDetection's exports, with NMS or without. They too differ in their pre-processing."""
    if not (decoders := _of_paddle(model)):
        raise model.mismatch("rows of class, score and box, and their count; or boxes and scores")
    return [Reading(decoder, {}, is_evident=True) for decoder in decoders]


def in_separate_outputs(model: Signature) -> list[str]:
    """Return the ways to read outputs of boxes, scores and classes, perhaps after a count."""
    shapes = model.shapes
    if len(shapes) not in (3, 4) or any(shape[1:] not in ((), (1,)) for shape in shapes[:-3]):
        return []
    box = min((-3, -2, -1), key=lambda index: -len(shapes[index]))
    found = []
    for score, label in permutations(index for index in (-3, -2, -1) if index != box):
        fits = (
            shapes[score] and shapes[score] == shapes[label] and shapes[box] == (*shapes[score], 4)
        )
        if fits and not _holds_classes(model, score) and not _holds_scores(model, label):
            parts = ["count"] * len(shapes)
            parts[box], parts[score], parts[label] = "box", "score", "class"
            found.append("/".join(parts))
    return found


def _of_one_table(model: Signature) -> list[Reading]:
    evidence, rows = model.evidence, model.shapes[0][1]
    more, width = extras(model, model.shapes[0][2] - 6)
    decoder = replace(FINAL, box_form="centre") if "angle" in more else FINAL
    decoder = replace(decoder, max_detections=MOST_MASKS) if "mask" in more else decoder
    if not evidence.task and model.has_every_candidate(rows):
        decoder = replace(decoder, nms=BEFORE_NMS.nms)  # none can have run
    probed = model.probed_rows()
    are_fractions = probed is not None and are_scores(probed[:, :5]) and not evidence.is_final
    if evidence.task or width:
        is_rtdetr = evidence.is_rtdetr or (are_fractions and not width)
        is_evident = bool(evidence.task or prototypes(model)) and not is_rtdetr
        return [Reading(replace(decoder, columns=_USUAL + more), LETTERBOXED, is_evident)]
    # Many other models have one output of this shape.
    is_evident = model.outputs[0].name == "output0" and not model.has_every_candidate(rows)
    if _USUAL in (orders := _fitting(model, _OF_SIX) or [_USUAL]):
        orders, is_evident = [_USUAL], is_evident and gives_corners_and_class(model)
    is_evident &= probed is not None and not are_fractions
    return [Reading(replace(decoder, columns=x), LETTERBOXED, is_evident) for x in orders]


def _of_mmdeploy(model: Signature) -> list[BoxTable]:
    shapes = model.shapes[:2]
    dets, labels = (0, 1) if len(shapes[0]) == 3 else (1, 0)
    if len(shapes) < 2 or len(shapes[dets]) != 3 or shapes[dets][:2] != shapes[labels]:
        return []
    form = {5: "box,score", 6: "box,angle,score"}.get(shapes[dets][2])  # the second is MMRotate's
    if form is None or not _holds_classes(model, labels):
        return []
    columns = f"class/{form}" if dets else f"{form}/class"
    return [replace(FINAL, columns=columns, box_form="centre" if "angle" in form else "corners")]


def _of_paddle(model: Signature) -> list[BoxTable]:
    first, *rest = model.shapes
    asks_for_scale = any(tensor.name == "scale_factor" for tensor in model.inputs)
    if [len(first), *map(len, rest)] == [3, 3] and first[1:] == (rest[0][2], 4) and asks_for_scale:
        return [replace(BEFORE_NMS, columns="box/scores", box_form="corners")]
    is_counted = [*map(len, rest)] in ([1], [1, 3])  # the last would be masks
    if first[1:] != (6,) or not (is_counted or (asks_for_scale and not rest)):
        return []
    orders = _fitting(model, (_PADDLES, *_OF_SIX[:2]))
    orders = orders[:1] if asks_for_scale else orders
    return [replace(FINAL, columns=order + "/count" * is_counted) for order in orders]


def _fitting(model: Signature, orders: Sequence[str]) -> list[str]:
    """Return the orders of the first output's columns that its graph and its values allow."""
    width, rows = model.shapes[0][-1], model.probed_rows()
    endings = [ending for size, ending in model.runs(width) for _ in range(size)] or [""] * width

    def fits(role: str, column: int) -> bool:
        values = np.zeros(1) if rows is None else rows[:, column]
        if role in ("class", "image"):
            return endings[column] in ("", INDEX) and are_whole(values)
        return endings[column] != INDEX and (role == "box" or are_scores(values))

    roles = {order: order.replace("box", "box,box,box,box").split(",") for order in orders}
    return [order for order in orders if all(map(fits, roles[order], range(width)))]


def _holds_classes(model: Signature, output: int) -> bool:
    tensor = model.outputs[output]
    is_integer = np.dtype(tensor.dtype).kind != "f" or model.ends_in(output) == INDEX
    return is_integer or bool(re.fullmatch(r"(\w+_)?(labels|classes)", tensor.name))


def _holds_scores(model: Signature, output: int) -> bool:
    tensor = model.outputs[output]
    if model.ends_in(output) in ("Sigmoid", "Softmax") or re.fullmatch(
        r"(\w+_)?scores", tensor.name
    ):
        return True
    return not are_whole(model.probe().get(tensor.name, np.zeros(1)))
