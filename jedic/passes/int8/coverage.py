"""Say when the calibration samples do not stand for what the model will see."""

from __future__ import annotations

from typing import Mapping, Sequence

import cv2
import numpy as np

from jedic.ir import Graph
from jedic.ir.nodes import describe
from jedic.ir.observing import Observer
from jedic.passes.int8.samples import Sample, SampleReader, spread
from jedic.passes.int8.scheme import is_weighted
from jedic.wording import counted

_LOOKED_AT = 16  # samples
_DIM = 128  # of 255
_BLURRED, _STEP = 32, np.ones((2, 2), np.uint8)  # levels from one pixel to the next
_STRAY_VALUES = 0.005  # of a tensor's, beyond which a sample lies outside
_STRAY_SAMPLES = 0.2


def poor_images(reader: SampleReader, frames: Sequence[Sample]) -> str | None:
    """Say if no image is bright, or none sharp: the check, which sees only these, cannot tell."""
    levels, edges = [], []
    for frame in spread([frame for frame in frames if frame.is_image], _LOOKED_AT):
        image = reader.image(frame)
        size = reader.app.layout.width, reader.app.layout.height
        pixels = cv2.resize(image.pixels, size) if image.width > size[0] else image.pixels
        levels.append(np.percentile(pixels[::2, ::2], 99.9))
        edges.append(np.percentile(cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, _STEP), 99.9))
    if levels and max(levels) < _DIM:
        fault = f"dim: they reach {max(levels):.0f} of 255, so INT8 was checked on no brighter"
    elif edges and max(edges) < _BLURRED:
        fault = "blurred, so INT8 was checked on no sharper"
    else:
        return None
    cure = "Add some, or check on them with --validation PATH."
    return f"the calibration images are {fault} scene. {cure}"


def outside_ranges(
    graph: Graph, bounds: Mapping[str, float], reader: SampleReader, frames: Sequence[Sample]
) -> str | None:
    """Look at what enters the layers with weights. `bounds` are the largest magnitudes expected."""
    readers = {n.inputs[0].name: n for n in reversed(graph.find(where=is_weighted))}
    observer = Observer(graph, [name for name in readers if bounds.get(name)], reader.libraries)
    strays, looked_at = [], spread(frames, _LOOKED_AT)
    for inputs, contexts in reader.batches(looked_at):
        shares = {n: np.mean(np.abs(x) > 1.02 * bounds[n]) for n, x in observer.run(inputs)}
        outside = [name for name, share in shares.items() if share > _STRAY_VALUES]
        strays += outside[:1] * len(contexts)
    if len(strays) <= _STRAY_SAMPLES * len(looked_at):
        return None
    first = readers[max(strays, key=strays.count)]
    return (
        f"{len(strays)} of {counted(len(looked_at), 'validation sample')} lie outside the "
        f"calibrated ranges, mostly from the input of {describe(first)} on. "
        "Calibrate on images like them."
    )
