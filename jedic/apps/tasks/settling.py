"""Settle a model's pre-processing from what is known, read or asked for. It is never guessed."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Union

import numpy as np

from jedic.apps.tasks.configuration import Configuration, read_configuration
from jedic.apps.tasks.darknet import DARKNETS
from jedic.apps.tasks.evidence import DETECTING, Signature
from jedic.apps.tasks.families import FAMILIES, Match
from jedic.apps.tasks.preprocessing import NORMALIZATION, PRESETS, TORCHVISION, UNIT
from jedic.apps.tasks.task import Reading
from jedic.errors import InputError, suggest
from jedic.files import StrPath

Preprocess = Union[StrPath, Mapping[str, Any], None]  # as --preprocess and a recipe give it

NOT_DESCRIBED = "neither the model nor a file beside it describes it"

_OF_HUGGING_FACE = ("detr", "rtdetr", "rfdetr")  # whose files overrule what is usual for them


class Provided(NamedTuple):
    options: Mapping[str, Any] = {}
    basis: str = ""  # where they came from; empty if they leave the normalization open

    def under(self, other: Provided) -> Provided:
        return Provided({**self.options, **other.options}, other.basis or self.basis)


def known_of(match: Match) -> Provided:
    """Lay over what is usual for its family what the model's files and graph tell."""
    name, application, model, reading = match
    found = of_configuration(model, model.configuration if heeds_configuration(match) else None)
    if name not in FAMILIES:
        declared = {**reading.preprocessing, **application.all_defaults()}
        if found.basis and not any(key in declared for key in NORMALIZATION):
            return found.under(Provided(declared))
        return Provided(declared, "the application's own")
    usual = Provided(
        reading.preprocessing, f"as {name} models take it" * _has_normalization(reading)
    )
    known = usual.under(told if (told := of_metadata(model)).basis else found)
    return known.under(_of_graph(model, known))


def heeds_configuration(match: Match) -> bool:
    """YOLOs all take their images in one way, so a file beside one may be another model's."""
    return not _has_normalization(match.reading) or match.name in _OF_HUGGING_FACE


def _has_normalization(reading: Reading) -> bool:
    return "scale" in reading.preprocessing


def of_metadata(model: Signature) -> Provided:
    """Return what darknet or Ultralytics does, whatever has become of the model's tail."""
    evidence, layout = model.evidence, model.layout
    if layout is None:
        return Provided()
    crop = {"resize": "crop", "crop_base": min(layout.height, layout.width)}  # with no margin
    if darknet := evidence.darknet:
        fit = {"resize": "letterbox" if darknet.get("letter_box") else "stretch"}
        is_vector = darknet.get("cut") or any(math.prod(s[1:]) in s for s in model.shapes)
        is_classifier = not darknet.get("heads") and is_vector
        return Provided({**DARKNETS, **(crop if is_classifier else fit)}, "as darknet does it")
    if evidence.task not in (*DETECTING, "classify", "semantic", "depth"):
        return Provided()
    fit = {"resize": "stretch" if evidence.is_rtdetr else "letterbox"}
    sizing = {**crop, **TORCHVISION} if evidence.task == "classify" else fit
    return Provided({**UNIT, **sizing}, "by the model's metadata")


def of_configuration(model: Signature, configuration: Configuration | None) -> Provided:
    if configuration is None or model.layout is None:
        return Provided()
    options = configuration.preprocessing_for(model.layout)
    return Provided(options, f"as in {configuration.file}" if options else "")


def _of_graph(model: Signature, known: Provided) -> Provided:
    """A model that normalises by itself gets no more scaling."""
    if not (highest := model.evidence.rescales):
        return Provided()
    return Provided(
        {**UNIT, "scale": highest / 255}, known.basis or "the model scales its own input"
    )


def of_input_type(model: Signature) -> Provided:
    """Whole numbers cannot be scaled, whatever is asked."""
    if np.dtype(model.inputs[0].dtype).kind == "f":
        return Provided()
    return Provided({**UNIT, "scale": 1.0}, "an input of whole numbers takes the bytes")


def named_file(preprocess: Preprocess) -> Configuration | None:
    """Return the configuration that --preprocess names, unless it names a preset."""
    if not is_file(preprocess):
        return None
    if not isinstance(preprocess, (str, os.PathLike)) or not Path(preprocess).exists():
        raise InputError(
            f"--preprocess {preprocess} is no file, and none of {', '.join(PRESETS)}.",
            suggest(str(preprocess), PRESETS),
            "Give one of those, or a preprocessor_config.json or timm's config.json.",
        )
    return read_configuration(Path(preprocess))


def is_file(preprocess: Preprocess) -> bool:
    is_preset = isinstance(preprocess, str) and preprocess.strip().lower() in PRESETS
    return not (preprocess is None or is_preset or isinstance(preprocess, Mapping))


def of_flag(preprocess: Preprocess, model: Signature, sizing: Mapping[str, Any] | None) -> Provided:
    """A preset sets the normalization. `clip` and `imagenet` also replace a default `sizing`."""
    if preprocess is None or isinstance(preprocess, Mapping):
        return Provided(preprocess or {}, "as given" if preprocess else "")
    if configuration := named_file(preprocess):
        if not (source := of_configuration(model, configuration)).basis:
            raise InputError(f"{configuration.why_not()}.", "Give the options with --app-option.")
        return source
    name, layout = str(preprocess).strip().lower(), model.layout
    options = dict(PRESETS[name])
    if sizing is not None and layout is not None and name == "clip":
        side = min(layout.height, layout.width)
        options.update(TORCHVISION, resize="crop", crop_base=side, interpolation="pillow-bicubic")
    elif sizing is not None and name == "imagenet" and sizing.get("resize") == "crop":
        options.update(TORCHVISION)
    return Provided(options, f"by --preprocess {name}")
