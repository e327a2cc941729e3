"""A task: how images become a model's input, and what its outputs mean."""

from __future__ import annotations

import math
import re
from typing import Any, Literal, Mapping, NamedTuple, Tuple, Union

import msgspec
from msgspec.structs import asdict

from jedic.apps.tasks.embedded import Embedding
from jedic.apps.tasks.evidence import Signature
from jedic.apps.tasks.preprocessing import NORMALIZATION, PRESETS, Preprocessing
from jedic.errors import InputError, choose

# The columns that each part takes, with an example where its name must say.
_SIZES = {
    "box": "4", "objectness": "1", "score": "1", "class": "1", "image": "1", "count": "1",
    "angle": "1", "scores": "0", "prototypes": "0",
}  # fmt: skip
_EXAMPLES = {"keypoints": "17x3", "mask": "32", "skip": "10"}
_YOLOV3_ANCHORS = (10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326)

GREEDY_BETA = 0.6  # darknet's "greedynms" is DIoU with this exponent, whatever beta_nms says


class Part(NamedTuple):
    """A run of columns with one meaning."""

    name: str
    shape: tuple[int, ...]  # of one row's values. "scores" has 0: it takes the columns left over

    @property
    def width(self) -> int:
        return math.prod(self.shape)


class Outputs(msgspec.Struct, frozen=True, kw_only=True):
    """The decoder that leaves them as they are. The fields of every decoder are options."""


class Objects(Outputs, frozen=True, kw_only=True):
    """What every detector has. A heat map's peaks need no more."""

    threshold: float = 0.25
    max_detections: int = 10_000
    coco_ids: bool = True


class AnchorHeads(Objects, frozen=True, kw_only=True):
    """Raw YOLO heads that a darknet cfg describes."""

    nms: float = 0.45
    nms_kind: Literal["cfg", "iou", "diou"] = "cfg"
    nms_beta: float = GREEDY_BETA


class BareHeads(AnchorHeads, frozen=True, kw_only=True):
    """The same without a cfg. `anchors` run from the finest head up."""

    anchors: Tuple[float, ...] = _YOLOV3_ANCHORS
    scale_x_y: float = 1.0


class BoxTable(Objects, frozen=True, kw_only=True):
    """How a detector's outputs are read, as a table with a row for each box.

    An object's mask is where the sum of the `prototypes`, an output of planes that cover the
    input, is positive when weighted by its `mask` columns. Without those, each row has a plane.
    """

    # What the outputs' columns hold, in order: commas part columns, and slashes outputs.
    columns: str = "box,scores"
    transposed: bool = False  # boxes lie along the last axis
    box_form: Literal["centre", "corners", "corners-yx", "corner-size"] = "centre"
    # Of boxes and keypoints: the input's pixels, fractions of it, or cells of its grids.
    units: Literal["pixels", "fractions", "cells"] = "pixels"
    activation: Literal["none", "sigmoid", "softmax"] = "none"  # that the scores still need
    best_class: bool = False  # a box is reported once, and not for each class that passes
    nms: float = 1.0  # the overlap above which the weaker box of a class goes; at 1, none does

    @property
    def parts(self) -> list[list[Part]]:
        """The parts of each output. One that is not used has none."""
        texts = self.columns.split("/")
        return [[_part(word) for word in text.split(",") if word.strip()] for text in texts]


class Classes(Outputs, frozen=True, kw_only=True):
    top: int = 5
    # That the scores still need. With auto, a softmax, unless they are probabilities already.
    activation: Literal["auto", "sigmoid"] = "auto"


class ClassMap(Outputs, frozen=True, kw_only=True):
    class_axis: Literal["first", "last"] = "first"  # of those after the batch
    enlarge: Literal["logits", "classes"] = "logits"  # which are brought to the image's size
    foreground: float = 0.5
    sigmoid: bool = False


class Pixels(Outputs, frozen=True, kw_only=True):
    """`range` is the input's, 0 to 1, 0 to 255, or the output's own least to greatest value."""

    range: Literal["input", "unit", "bytes", "auto"] = "input"


Decoder = Union[Outputs, Objects, AnchorHeads, BareHeads, BoxTable, Classes, ClassMap, Pixels]


class Reading(NamedTuple):
    """One way to understand a model. A recogniser returns those that fit a `Signature`."""

    decoder: Decoder
    preprocessing: Mapping[str, Any] = {}  # as far as all such models share it
    is_evident: bool = False  # it may be chosen although the user has not named it


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """It holds every option, so that later defaults do not change a bundle's results."""

    name: str  # of the application
    model: Signature  # without what --embed has put around it
    preprocessing: Preprocessing | None  # None for bare tensors
    decoder: Decoder
    own_options: Mapping[str, Any] = {}  # that a user's class adds
    is_built_in: bool = True
    is_settled: bool = True  # otherwise nothing says how its input is normalized
    basis: str = ""  # where the pre-processing came from, or why it is not settled
    names: tuple[str, ...] = ()
    embedding: Embedding | None = None

    @property
    def options(self) -> dict[str, Any]:
        images = {} if self.preprocessing is None else asdict(self.preprocessing)
        return {**images, **asdict(self.decoder), **self.own_options}

    @property
    def settled_options(self) -> dict[str, Any]:
        return {
            key: x for key, x in self.options.items() if self.is_settled or key not in NORMALIZATION
        }

    def describe(self) -> str:
        """Return the line that tells the user how pixels become the input."""
        if not self.is_settled:
            return f"Pre-processing: unknown, as {self.basis}. Images will need --preprocess."
        return f"Pre-processing: {self.preprocessing}{f' ({self.basis})' if self.basis else ''}."

    def require_settled(self) -> None:
        """Whatever is about to turn an image into the model's input calls this."""
        if not self.is_settled:
            raise unknown_preprocessing(self.basis)


def unknown_preprocessing(why: str) -> InputError:
    return InputError(
        f"images cannot be pre-processed for this model, as {why}.",
        f"Say how it was trained with --preprocess: {', '.join(PRESETS)}, or its "
        "preprocessor_config.json or timm's config.json.",
        "For another normalization, give scale, mean and std with --app-option.",
    )


def _part(word: str) -> Part:
    name, colon, size = word.partition(":")
    name = choose("column", name, [*_SIZES, *_EXAMPLES])
    if name in _SIZES and not colon:
        return Part(name, (int(_SIZES[name]),))
    form = "[1-9][0-9]{0,5}" + ("x[23]" if name == "keypoints" else "")
    if name in _SIZES or not re.fullmatch(form, size := size.strip().lower()):
        example = f"{name}:{_EXAMPLES[name]}" if name in _EXAMPLES else name
        raise InputError(f"cannot read the column {word!r}.", f"Write it like {example}.")
    return Part(name, tuple(map(int, size.split("x"))))
