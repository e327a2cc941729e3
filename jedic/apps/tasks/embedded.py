"""The host's side of --embed: what is left to it when the graph pre- and post-processes."""

from __future__ import annotations

from typing import List, Optional, Tuple

import msgspec

from jedic.apps.pixels import Image
from jedic.apps.tasks.preprocessing import (
    Letterbox,
    Preprocessing,
    Preprocessor,
    Rectangle,
    keep_shape,
)
from jedic.bundle.manifest import TensorSpec
from jedic.runtime.frames import ImageShape

# The outputs of a tail. All begin with the batch, and their rows run from the best down.
CANDIDATES = "candidates"  # K x 6: left, top, right and bottom in the input's pixels, score, class
KEYPOINTS = "candidate_keypoints"  # K x points x 3
MASK_WEIGHTS = "candidate_masks"  # K x prototypes
ANGLES = "candidate_angles"  # K
TOP_SCORES = "top_scores"  # K; a detector adds the best score that it left out, if any
TOP_CLASSES = "top_classes"  # K
CLASS_MAP = "class_map"  # height x width

USUAL_CANDIDATES = 1000


class Embedding(msgspec.Struct, frozen=True, kw_only=True):
    inputs: List[TensorSpec]  # the model's own, to which the application's options refer
    outputs: List[TensorSpec]
    frame_size: Optional[Tuple[int, int]] = None  # width and height; without, the host resizes
    has_tail: bool = False  # without, the outputs are the model's own
    top_k: int = 0  # the rows that the tail keeps, if it chooses any
    fixed: List[str] = []  # the options that were compiled in
    # The model's outputs that the stages keep: a segmenter's logits, or all of a crowd's boxes.
    spare: List[str] = []
    resized: Optional[str] = None  # with `frame_size`: the bytes that the resizing gives

    @property
    def inner_tensors(self) -> List[str]:
        """Those that the runtime needs from the stages, although the bundle does not show them."""
        return [*self.spare, *filter(None, [self.resized])]

    def preprocessors(self, network: Preprocessor) -> tuple[Preprocessor, Preprocessor]:
        """Return what fills the bundle's input, and what fills that or the `resized` tensor."""
        settings = msgspec.structs.replace(network.settings, channels="bgr")
        resizer = Preprocessor(settings, network.layout._replace(channels_last=True), "uint8")
        if self.frame_size is None:
            return resizer, resizer
        fitter = _FrameFitter(settings, network, *self.frame_size)
        return fitter, resizer if self.resized else fitter


class _FrameFitter(Preprocessor):
    """Fits an image to the frame, so that the graph's own resizing puts it where it should be."""

    def __init__(
        self, settings: Preprocessing, network: Preprocessor, width: int, height: int
    ) -> None:
        super().__init__(
            settings, ImageShape(network.layout.channels, height, width, True), "uint8"
        )
        self._left, self._top, new_width, new_height = network.rectangle(width, height)
        self._network, self._zoom = network, (new_width / width, new_height / height)

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        frame = self.layout.width, self.layout.height
        if self.settings.resize.startswith("letterbox"):  # the graph pads what lies beyond it
            return keep_shape(width, height, *frame, cover=False)
        new_width, new_height = self._network.scaled_size(width, height)
        return round(new_width / self._zoom[0]), round(new_height / self._zoom[1])

    def _placement(self, image: Image, rectangle: Rectangle) -> Letterbox:
        (left, top, new_width, new_height), (x, y) = rectangle, self._zoom
        place = self._left + left * x, self._top + top * y, new_width * x, new_height * y
        return Letterbox(image.width, image.height, *place)
