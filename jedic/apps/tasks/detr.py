"""The tables of DETR and its heirs, which give a row for each query and need no NMS."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping

import numpy as np

from jedic.apps.tasks.application import Signature
from jedic.apps.tasks.evidence import are_scores, are_whole, ends_in, probed_rows
from jedic.apps.tasks.preprocessing import IMAGENET
from jedic.apps.tasks.table import TableDetector

_ORIGINAL = 92  # classes, with "no object"


class Detr(TableDetector):
    """Logits and boxes. Deformable DETR needs `activation=sigmoid`."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **IMAGENET,
        "units": "fractions",
        "activation": "softmax",
    }

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        return _has_queries(model) and "pred_boxes" in model.shapes_by_name

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        return {**super().defaults_for(model), **_query_options(model)}

    def setup(self) -> None:
        if not _has_queries(self.model):
            raise self.mismatch(
                "logits of batch x queries x classes, and batch x queries x 4 boxes"
            )
        super().setup()

    def constant_inputs(self) -> dict[str, Any]:
        masks = {tensor.name: 1 for tensor in self.model.inputs[1:]}  # nothing is padding
        return {**masks, **super().constant_inputs()}


class RfDetr(Detr):
    """RF-DETR and LW-DETR: `dets`, logits named `labels`, and perhaps `masks`."""

    defaults: ClassVar[Mapping[str, Any]] = {"activation": "sigmoid"}

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        names = [tensor.name for tensor in model.outputs[:2]]
        return _has_queries(model) and sorted(names) == ["dets", "labels"]

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        defaults = super().defaults_for(model)
        if [(len(shape), shape[:2]) for shape in model.shapes[2:]] == [(4, model.shapes[0][:2])]:
            defaults["columns"] += "/prototypes"
        return defaults


class RtDetr(TableDetector):
    """RT-DETR, D-FINE and DEIM: as their authors, Ultralytics or Hugging Face export them."""

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        first, *rest = model.shapes
        if rest:
            if any(tensor.name == "orig_target_sizes" for tensor in model.inputs):
                return bool(final_columns(model))
            # Only the original's classes tell its logits from these.
            return Detr.recognises(model) and all(s[2:] != (_ORIGINAL,) for s in model.shapes)
        facts = model.facts
        if len(first) != 3 or not first[2] > 4 or facts.get("task", "detect") != "detect":
            return False
        if facts.get("is_rtdetr"):
            return True
        if facts.get("is_final") or first[1] < first[2] or model.outputs[0].name != "output0":
            return False
        return (
            first[1] <= 300 and (rows := probed_rows(model)) is not None and are_scores(rows[:, :5])
        )

    @classmethod
    def defaults_for(cls, model: Signature) -> dict[str, Any]:
        own: dict[str, Any] = {"units": "fractions"}
        if columns := final_columns(model):
            own = {"columns": columns, "box_form": "corners"}
        elif _has_queries(model):
            own.update({"activation": "sigmoid", **_query_options(model)})
        elif _has_chosen_classes(model):
            own["columns"] = "box,score,class"
        return {**super().defaults_for(model), **own}


def final_columns(model: Signature) -> str:
    """Return the columns of outputs for boxes, scores and classes, or nothing for any others."""
    shapes = model.shapes
    if len(shapes) not in (3, 4) or any(shape[1:] not in ((), (1,)) for shape in shapes[:-3]):
        return ""
    # torchvision, and EfficientNMS with its count first. Boxes have the most axes, and whole
    # numbers are classes. Else a name decides, or the order.
    are_classes = [
        np.dtype(tensor.dtype).kind != "f" or tensor.name in ("labels", "classes")
        for tensor in model.outputs
    ]
    box, score, label = sorted((-3, -2, -1), key=lambda i: (-len(shapes[i]), are_classes[i]))
    if not shapes[score] or shapes[score] != shapes[label] or shapes[box] != (*shapes[score], 4):
        return ""
    parts = ["count"] * len(shapes)
    parts[box], parts[score], parts[label] = "box", "score", "class"
    return "/".join(parts)


def _has_queries(model: Signature) -> bool:
    shapes = model.shapes[:2]
    return [len(shape) for shape in shapes] == [3, 3] and shapes[0][:2] == shapes[1][:2]


def _query_options(model: Signature) -> dict[str, Any]:
    if not _has_queries(model):
        return {}
    is_named = model.outputs[0].name in ("dets", "boxes", "pred_boxes")  # there may be four classes
    scores = int(is_named or model.shapes[1][2] != 4)
    options = {"columns": "box/scores" if scores else "scores/box"}
    if ending := ends_in(model, scores):
        options["activation"] = "none"
        if ending == "Softmax":  # the last is "no object"
            options["columns"] = options["columns"].replace("scores", "scores,skip:1")
    return options


def _has_chosen_classes(model: Signature) -> bool:
    """Ultralytics once gave every class's score, and now the best. Two classes make six columns."""
    if model.shapes[0][2:] != (6,):
        return False
    if model.facts.get("classes", 2) != 2:
        return True
    return (rows := probed_rows(model)) is not None and are_whole(rows[:, 5])
