"""Image-to-image models: depth and enhanced images."""

from __future__ import annotations

import cv2
import numpy as np

from jedic.apps.results import DepthMap, Picture
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.evidence import Signature, Tensors
from jedic.apps.tasks.planes import resample
from jedic.apps.tasks.preprocessing import Letterbox
from jedic.apps.tasks.task import Outputs, Pixels, Reading
from jedic.arrays import Array
from jedic.runtime.frames import ImageShape


def depth(model: Signature) -> list[Reading]:
    shape = model.shapes[0]
    if 0 in shape or sum(size > 1 for size in shape[1:]) != 2:
        raise model.mismatch("a first output with one number for each pixel")
    is_named = model.evidence.task == "depth" or model.outputs[0].name == "predicted_depth"
    return [Reading(Outputs(), {}, is_named)]


class Depth(Application):
    """One number for each pixel, brought to the image's size."""

    def postprocess(self, placement: Letterbox, outputs: Tensors) -> DepthMap:
        plane = np.nan_to_num(outputs[self.model.outputs[0].name].squeeze(), posinf=0, neginf=0)
        return DepthMap(resample(plane, placement, self.layout))


def enhance(model: Signature) -> list[Reading]:
    return [Reading(Pixels())]


class Enhance(Application):
    """An image in, an image out: denoising, super-resolution, or style."""

    decoder: Pixels

    def setup(self) -> None:
        shape = self.model.shapes[0]
        layout = ImageShape.of((shape[0], 1, *shape[1:]) if len(shape) == 3 else shape)
        if layout is None or 0 in shape:
            raise self.model.mismatch("a first output that is a grey or colour image")
        self._output = layout

    def postprocess(self, placement: Letterbox, outputs: Tensors) -> Picture:
        tensor = outputs[self.model.outputs[0].name]
        planes = self._output.planes(tensor if tensor.ndim == 4 else tensor[None])
        levels = np.nan_to_num(self._as_bytes(planes)).clip(0, 255).round().astype(np.uint8)
        pixels = cv2.merge(list(levels[:: -1 if self.options["channels"] == "rgb" else 1]))
        if len(levels) == 1:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_GRAY2BGR)

        # Cut any padding off, and undo any stretching, at the model's own magnification.
        zoom_x, zoom_y = pixels.shape[1] / self.layout.width, pixels.shape[0] / self.layout.height
        left, top = max(int(placement.left * zoom_x), 0), max(int(placement.top * zoom_y), 0)
        new_width, new_height = (
            max(round(n), 1) for n in (placement.new_width * zoom_x, placement.new_height * zoom_y)
        )
        pixels = pixels[top : top + new_height, left : left + new_width]
        if self.options["resize"] == "stretch":
            # Larger than the image only where the model made that many pixels.
            available = max(new_width / placement.width, new_height / placement.height)
            zoom = max(min(zoom_x, available), 1)
            size = round(placement.width * zoom), round(placement.height * zoom)
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_CUBIC)
        return Picture(pixels)

    def _as_bytes(self, planes: Array) -> Array:
        levels: Array = planes.astype(np.float32)
        if self.decoder.range == "auto":
            levels -= levels.min()
            levels *= 255 / (levels.max() or 1)
        elif self.decoder.range == "unit":
            levels *= 255
        elif self.decoder.range == "input" and planes.dtype.kind == "f":
            mean, std = np.array([self.options["mean"], self.options["std"]])[
                :, : len(planes), None, None
            ]
            levels = (levels * std + mean) / self.options["scale"]
        return levels
