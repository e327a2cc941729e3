"""JEDI's applications and pre-processing keys, as ours and their options."""

from __future__ import annotations

import math
from typing import Any

from jedic.apps.tasks.families import FAMILIES
from jedic.apps.tasks.preprocessing import IMAGENET, UNIT
from jedic.jedi.syntax import Group

THRESHOLD = 0.01  # JEDI's, which is fixed there

_APPLICATIONS = {
    "YoloApplication": "yolo",
    "CenternetApplication": "centernet",
    "YoloOnnxApplication": "yolo-heads",
    "YoloEnd2EndOnnxApplication": "end2end",
    "DETROnnxApplication": "detr",
    "ImageClsOnnxApplication": "classify",
    **{name: name for name in FAMILIES if name != "tensors"},
}
_CLASSIFIER_MODES: dict[str, dict[str, Any]] = {
    "resize": {"resize": "stretch", **UNIT},
    "letterbox": {"resize": "letterbox", "pad": 127, **UNIT},
    "resize_norm": {"resize": "stretch", **IMAGENET},
    "resize_crop_norm": {"resize": "stretch-crop", **IMAGENET},
    "resize_crop": {"resize": "crop", "scale": 1, "mean": 127, "std": 128},
    "resize_crop_norm_ml": {
        "resize": "crop",
        "scale": 1,
        "mean": (123.68, 116.78, 103.94),
        "std": 1,
    },
}
_INTERPOLATIONS = {
    "opencv_linear": "linear",
    "opencv_area": "area",
    "pillow_bilinear": "pillow-bilinear",
    "pillow_bicubic": "pillow-bicubic",
}


def choose_application(group: Group) -> str:
    return _APPLICATIONS[group.word("app_type", "YoloApplication", _APPLICATIONS)]


def image_options(group: Group, app: str) -> dict[str, Any]:
    """Return how images become the input, which calibration shares and a bundle stores."""
    options: dict[str, Any] = {}
    mode = group.word(
        "image_preprocessing", "resize" if app == "classify" else "", _CLASSIFIER_MODES
    )
    if mode:
        options.update(_CLASSIFIER_MODES[mode], crop_base=0)
    if interpolation := group.word("resize_interpolation", "", _INTERPOLATIONS):
        options["interpolation"] = _INTERPOLATIONS[interpolation]
    if size := group.number("crop_base_size", 1, 2**15 - 1):
        options["crop_base"] = size
    for option in ("mean", "std"):
        if values := _decimals(group, f"image_norm_{option}", 3):
            options[option] = values
    return options


def detector_options(group: Group) -> dict[str, Any]:
    """Return the keys that are ours alone. Changing them needs no new bundle."""
    return {key: values[0] for key in ("threshold", "nms") if (values := _decimals(group, key, 1))}


def _decimals(group: Group, key: str, count: int) -> tuple[float, ...]:
    try:
        values = tuple(map(float, group.items(key)))
    except ValueError:
        values = (math.nan,)
    if len(values) not in (0, count) or not all(map(math.isfinite, values)):
        what = "one number" if count == 1 else f"{count} numbers, joined by commas"
        raise group.fault(key, f"must be {what}.", "A decimal takes a point: 0.5.")
    return values
