"""Image-to-image models: segmentation masks, depth and enhanced pictures."""

from __future__ import annotations

from typing import Any, ClassVar, Mapping

import cv2
import numpy as np

from jedic.apps.results import DepthMap, Mask, Picture
from jedic.apps.tasks.application import Application, Signature, Tensors
from jedic.apps.tasks.detector import logit
from jedic.apps.tasks.embedding import CLASS_MAP
from jedic.apps.tasks.evidence import are_scores, ends_in
from jedic.apps.tasks.planes import resample
from jedic.apps.tasks.preprocessing import IMAGENET, Placement
from jedic.arrays import Array
from jedic.errors import choose
from jedic.runtime.frames import ImageShape


class Segment(Application):
    """A score for each class and pixel, one foreground score for each pixel, or whole classes."""

    defaults: ClassVar[Mapping[str, Any]] = {**IMAGENET, "foreground": 0.5, "sigmoid": False}

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        return model.facts.get("task") == "semantic" and len(model.shapes[0]) in (3, 4)

    def setup(self) -> None:
        self.require("foreground", 0, 1)
        level, shape = self.options["foreground"], self.model.shapes[0]
        self.level = logit(level) if self.options["sigmoid"] else level  # of the foreground
        if len(shape) not in (3, 4) or 0 in shape:
            raise self.mismatch("a first output of batch x classes x height x width")
        self._is_classes = np.dtype(self.model.outputs[0].dtype).kind != "f"
        planes = 1 if len(shape) == 3 else shape[3 if self.layout.channels_last else 1]
        self._is_foreground = planes == 1 and not self._is_classes
        if not self._is_classes:
            self.classes = max(planes, 2)

    def postprocess(self, placement: Placement, outputs: Tensors) -> Mask:
        self._watch(outputs)
        classes = outputs[CLASS_MAP][0] if self._has_tail else self._class_map(outputs)
        classes = classes.astype(np.uint8 if classes.max() < 256 else np.uint16)
        # Sample the grid at the centre of each of the image's pixels.
        rows, columns = (
            ((start + (np.arange(size) + 0.5) * span / size) * cells / side).astype(int)
            for start, span, size, cells, side in (
                (placement.top, placement.down, placement.height, len(classes), self.layout.height),
                (
                    placement.left,
                    placement.across,
                    placement.width,
                    len(classes.T),
                    self.layout.width,
                ),
            )
        )
        return Mask(classes.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip"))

    def _class_map(self, outputs: Tensors) -> Array:
        scores: Array = outputs[self.model.outputs[0].name][0]
        if scores.ndim == 2:
            scores = scores[None]
        elif self.layout.channels_last:
            scores = scores.transpose(2, 0, 1)
        if len(scores) > 1:
            return np.asarray(scores.argmax(axis=0))
        return np.asarray(scores[0] if self._is_classes else scores[0] > self.level)

    def _fault(self, outputs: Tensors) -> str | None:
        is_raw = not are_scores(outputs[self.model.outputs[0].name])
        if self._is_foreground and is_raw and not self.options["sigmoid"]:
            return "the foreground's scores lie outside 0 to 1. Try --app-option sigmoid=true."
        if self._is_foreground and self.options["sigmoid"] and ends_in(self.model, 0):
            return "the model has applied its sigmoid already. Try --app-option sigmoid=false."
        return None


class Depth(Application):
    """One number for each pixel, brought to the image's size."""

    defaults: ClassVar[Mapping[str, Any]] = IMAGENET

    @classmethod
    def recognises(cls, model: Signature) -> bool:
        is_named = model.facts.get("task") == "depth" or model.outputs[0].name == "predicted_depth"
        return is_named and _is_one_plane(model.shapes[0])

    def setup(self) -> None:
        if not _is_one_plane(self.model.shapes[0]):
            raise self.mismatch("a first output with one number for each pixel")

    def postprocess(self, placement: Placement, outputs: Tensors) -> DepthMap:
        plane = np.nan_to_num(outputs[self.model.outputs[0].name].squeeze(), posinf=0, neginf=0)
        return DepthMap(resample(plane, placement, self.layout))


def _is_one_plane(shape: tuple[int, ...]) -> bool:
    return 0 not in shape and sum(size > 1 for size in shape[1:]) == 2


class Enhance(Application):
    """A picture in, a picture out: denoising, super-resolution, or style.

    `range` says how to read the output: as the `input` is scaled, as `unit` (0 to 1), as `bytes`,
    or stretched from its own least to its greatest value (`auto`).
    """

    defaults: ClassVar[Mapping[str, Any]] = {"range": "input"}

    def setup(self) -> None:
        self._range = choose("range", self.options["range"], ("input", "unit", "bytes", "auto"))
        shape = self.model.shapes[0]
        layout = ImageShape.of((shape[0], 1, *shape[1:]) if len(shape) == 3 else shape)
        if layout is None or 0 in shape:
            raise self.mismatch("a first output that is a grey or colour image")
        self._output = layout

    def postprocess(self, placement: Placement, outputs: Tensors) -> Picture:
        tensor = outputs[self.model.outputs[0].name]
        planes = self._output.planes(tensor if tensor.ndim == 4 else tensor[None])
        levels = np.nan_to_num(self._as_bytes(planes)).clip(0, 255).round().astype(np.uint8)
        pixels = cv2.merge(list(levels[:: -1 if self.options["channels"] == "rgb" else 1]))
        if len(levels) == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)

        # Cut any padding off, and undo any stretching, at the model's own magnification.
        zoom_x, zoom_y = pixels.shape[1] / self.layout.width, pixels.shape[0] / self.layout.height
        left, top = max(int(placement.left * zoom_x), 0), max(int(placement.top * zoom_y), 0)
        across, down = (
            max(round(n), 1) for n in (placement.across * zoom_x, placement.down * zoom_y)
        )
        pixels = pixels[top : top + down, left : left + across]
        if self.options["resize"] == "stretch":
            # Larger than the image only where the model made that many pixels.
            zoom = max(min(zoom_x, max(across / placement.width, down / placement.height)), 1)
            size = round(placement.width * zoom), round(placement.height * zoom)
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
        return Picture(pixels)

    def _as_bytes(self, planes: Array) -> Array:
        levels: Array = planes.astype(np.float32)
        if self._range == "auto":
            levels -= levels.min()
            levels *= 255 / (levels.max() or 1)
        elif self._range == "unit":
            levels *= 255
        elif self._range == "input" and planes.dtype.kind == "f":
            mean, std = np.array([self.options["mean"], self.options["std"]])[
                :, : len(planes), None, None
            ]
            levels = (levels * std + mean) / self.options["scale"]
        return levels
