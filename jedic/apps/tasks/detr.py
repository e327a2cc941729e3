"""Recognise DETR and its heirs, which give a row for each query and need no NMS."""

from __future__ import annotations

from msgspec.structs import replace

from jedic.apps.tasks.evidence import Signature, are_scores, are_whole
from jedic.apps.tasks.final_boxes import FINAL, in_separate_outputs
from jedic.apps.tasks.preprocessing import IMAGENET, UNIT
from jedic.apps.tasks.task import BoxTable, Reading

_ORIGINAL = 92  # classes, with "no object"
_QUERIES = 300  # of Ultralytics' RT-DETR


def detr(model: Signature) -> list[Reading]:
    """Logits and boxes. Deformable DETR has sigmoids, which only its configuration tells."""
    has_sigmoids = model.configuration is not None and model.configuration.has_sigmoids
    is_evident = "pred_boxes" in model.shapes_by_name
    return [Reading(_of_queries(model, has_sigmoids=has_sigmoids), IMAGENET, is_evident)]


def rfdetr(model: Signature) -> list[Reading]:
    """RF-DETR and LW-DETR: `dets`, logits named `labels`, and perhaps `masks`."""
    decoder = _of_queries(model, has_sigmoids=True)
    if model.has_mask_planes:
        decoder = replace(decoder, columns=f"{decoder.columns}/prototypes")
    is_evident = sorted(tensor.name for tensor in model.outputs[:2]) == ["dets", "labels"]
    return [Reading(decoder, IMAGENET, is_evident)]


def rtdetr(model: Signature) -> list[Reading]:
    """RT-DETR, D-FINE and DEIM: as their authors, Hugging Face or Ultralytics export them."""
    if columns := in_separate_outputs(model):
        is_evident = any(tensor.name == "orig_target_sizes" for tensor in model.inputs)
        return [Reading(replace(FINAL, columns=x), UNIT, is_evident) for x in columns]
    if _has_queries(model):  # only the original's classes tell its logits from these
        is_original = any(shape[2:] == (_ORIGINAL,) for shape in model.shapes)
        is_evident = "pred_boxes" in model.shapes_by_name and not is_original
        return [Reading(_of_queries(model, has_sigmoids=True), UNIT, is_evident)]
    columns_of_one = "box,score,class" if _has_chosen_classes(model) else "box,scores"
    return [Reading(BoxTable(columns=columns_of_one, units="fractions"), UNIT, _is_rtdetrs(model))]


def _has_queries(model: Signature) -> bool:
    shapes = model.shapes[:2]
    return [len(shape) for shape in shapes] == [3, 3] and shapes[0][:2] == shapes[1][:2]


def _of_queries(model: Signature, *, has_sigmoids: bool) -> BoxTable:
    if not _has_queries(model):
        raise model.mismatch("logits of batch x queries x classes, and batch x queries x 4 boxes")
    is_named = model.outputs[0].name in ("dets", "boxes", "pred_boxes")  # there may be four classes
    scores = int(is_named or model.shapes[1][2] != 4)
    decoder = BoxTable(columns="box/scores" if scores else "scores/box", units="fractions")
    if (ending := model.ends_in(scores)) == "Softmax":  # the last is "no object"
        return replace(decoder, columns=decoder.columns.replace("scores", "scores,skip:1"))
    return (
        decoder if ending else replace(decoder, activation="sigmoid" if has_sigmoids else "softmax")
    )


def _is_rtdetrs(model: Signature) -> bool:
    """Tell whether the one table is that of Ultralytics' RT-DETR."""
    (first, *rest), evidence = model.shapes, model.evidence
    if rest or len(first) != 3 or first[2] <= 4 or evidence.task not in ("", "detect"):
        return False
    if evidence.is_rtdetr:
        return True
    if evidence.is_final or model.outputs[0].name != "output0":
        return False
    rows = model.probed_rows() if first[2] <= first[1] <= _QUERIES else None
    return rows is not None and are_scores(rows[:, :5])


def _has_chosen_classes(model: Signature) -> bool:
    """Ultralytics once gave every class's score, and now the best. Two classes make six columns."""
    if model.shapes[0][2:] != (6,):
        return False
    if model.evidence.classes not in (0, 2):
        return True
    return (rows := model.probed_rows()) is not None and are_whole(rows[:, 5])
