"""Hold an embedded graph's two ends to the NumPy code that they stand for."""

from __future__ import annotations

import copy
import math

import msgspec
import numpy as np

from jedic.apps import Application, Image
from jedic.apps.results import Detections
from jedic.apps.tasks.detector import Detector, as_detector, read_tail
from jedic.apps.tasks.embedded import CLASS_MAP
from jedic.apps.tasks.evidence import Tensors
from jedic.apps.tasks.preprocessing import Letterbox, Preprocessor
from jedic.arrays import Array, relative_error
from jedic.ir import Graph
from jedic.passes.embed.head import take_frames, take_pixels

_COMPARED = 20  # candidates


def network_input(app: Application, frame_size: tuple[int, int] | None, pixels: Array) -> Array:
    """Return what the head makes of the bundle's input, when none of it is folded away."""
    graph, spec = Graph(), app.model.inputs[0]
    entry = graph.add_input(spec.name, spec.static_shape or (), spec.dtype)
    with graph.append() as new:
        graph.add_output(new.op("Identity", entry))
    take_pixels(graph, app.preprocessor)
    if frame_size is not None:
        take_frames(graph, app.preprocessor, frame_size)
    (values,) = graph.run({spec.name: pixels}).values()
    return values


def head_error(
    app: Application, frame_size: tuple[int, int] | None, pixels: Array, found: Array
) -> float:
    """Return the mean difference from the host's own pre-processing, in grey levels."""
    host, expected = app.preprocessor, np.empty_like(found)
    if frame_size is None:  # the pixels have been resized already
        settings = msgspec.structs.replace(host.settings, resize="stretch")
        host = Preprocessor(settings, host.layout, found.dtype.name)
    host.write(Image.of(pixels[0]), expected)
    difference = np.abs(app.layout.planes(found[:1].astype(float) - expected[:1]))
    return float((difference.mean(axis=(1, 2)) / app.preprocessor.gains).max())


def tail_error(app: Application, expected: Tensors, embedded: Application, found: Tensors) -> float:
    """Return how far one image's results are apart, in a way that ties do not disturb."""
    if detector := as_detector(app):
        return _candidates_error(detector, expected, read_tail(found, -np.inf)[0][:_COMPARED])
    size = app.layout.width, app.layout.height
    whole = Letterbox(*size, 0, 0, *size)
    exact, result = app.postprocess(whole, expected), embedded.postprocess(whole, found)
    if CLASS_MAP in found:
        return float(np.mean(exact.classes != result.classes))
    return relative_error(result.scores, exact.scores[: len(result.scores)])


def _candidates_error(app: Detector, outputs: Tensors, found: Detections) -> float:
    """Each must be among the host's, and their scores must be the host's best."""
    found = found[(found.scores > 1e-6) & np.isfinite(found.boxes).all(axis=1)]
    if not len(found):
        return 0.0
    app = copy.copy(app)
    app.threshold = 0.99 * float(found.scores.min())
    app.options = {**app.options, "max_detections": np.inf}
    with np.errstate(all="ignore"):
        exact = app.decode(outputs)
    exact = exact[np.flatnonzero(np.isfinite(exact.boxes).all(axis=1))]
    error = relative_error(found.scores, np.sort(exact.scores)[::-1][: len(found)])
    if error < np.inf:
        rows, units = _rows(exact), np.abs(_rows(found)).max(axis=0).clip(min=1)
        error = max(
            error, *((np.abs(rows - row) / units).max(axis=1).min() for row in _rows(found))
        )
    return float(error)


def _rows(found: Detections) -> Array:
    parts = found.boxes, found.scores, found.classes, found.masks, found.keypoints, found.angles
    return np.hstack([x.reshape(len(x), math.prod(x.shape[1:])) for x in parts if x is not None])
