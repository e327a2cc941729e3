"""The head of --embed: from bytes as OpenCV gives them to the network's own input."""

from __future__ import annotations

from typing import Any, Mapping

import numpy as np
import onnx_graphsurgeon as gs

from jedic.apps.tasks.preprocessing import Preprocessor, resize_with_pillow
from jedic.arrays import Array
from jedic.ir import Builder, Graph
from jedic.ir.nodes import LAYER, is_float, is_op
from jedic.ir.resampling import resample_axis
from jedic.passes.int8.scheme import RANGES, is_weighted

_RESIZES: Mapping[str, Mapping[str, Any]] = {
    "linear": {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    "cubic": {"mode": "cubic", "coordinate_transformation_mode": "half_pixel"},
    "darknet": {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    "nearest": {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
}
_ANTIALIASED = ("pillow-bilinear", "pillow-bicubic", "pillow-lanczos", "pillow-nearest")
INTERPOLATIONS = (*_RESIZES, *_ANTIALIASED)


def take_pixels(graph: Graph, preprocessor: Preprocessor) -> list[gs.Node]:
    """Put the normalisation before the first input, and return its nodes.

    Before:  floats -> Conv(w)
    After:   bytes -> Cast -> Transpose -> Add -> Conv(w, scaled and reordered)

    TensorRT lets nothing but a Cast read bytes, so that comes first.
    """
    entry, layout = graph.inputs[0], preprocessor.layout
    readers, dtype = list(entry.outputs), np.dtype(entry.dtype)
    if not is_float(entry) and all(is_op(reader, "Cast") for reader in readers):
        dtype = np.dtype(np.float32)
    ranges = graph.metadata.get(RANGES, {})
    order = np.arange(layout.channels)[:: -1 if preprocessor.settings.channels == "rgb" else 1]
    gains, offsets, folded = preprocessor.gains, preprocessor.offsets, np.ones(layout.channels)
    if not layout.channels_last and dtype == np.float32 and all(map(_can_fold, readers)):
        # One INT8 scale serves all channels, so there only a gain that they share may move.
        folded = np.full_like(gains, gains[0]) if entry.name in ranges else gains
        for node in readers:
            _fold(graph, node, folded, order)
        gains, offsets, order = (gains / folded)[order], (offsets / folded)[order], np.sort(order)

    entry.dtype = np.dtype(np.uint8)
    entry.shape = [entry.shape[0], layout.height, layout.width, layout.channels]
    with graph.insert_after(entry) as new:
        x = new.op("Cast", entry, to=np.float32)
        x = x if layout.channels_last else new.op("Transpose", x, perm=[0, 3, 1, 2])
        x = _scale(new, x, 3 if layout.channels_last else 1, order, gains, offsets)
        if dtype != np.float32:
            x = new.op("Cast", x if dtype.kind == "f" else new.op("Round", x), to=dtype.type)
    for node in new.nodes:
        node.attrs[LAYER] = 0
    if entry.name in ranges:
        ranges[x.name] = float(ranges.pop(entry.name) / folded[0])
    return new.nodes


def take_frames(
    graph: Graph, preprocessor: Preprocessor, frame_size: tuple[int, int]
) -> list[gs.Node]:
    """Put the resizing before an input of bytes, and return its nodes. The last gives bytes too."""
    entry = graph.inputs[0]
    entry.shape = [entry.shape[0], *frame_size[::-1], entry.shape[3]]
    with graph.insert_after(entry) as new:
        x = new.op("Transpose", new.op("Cast", entry, to=np.float32), perm=[0, 3, 1, 2])
        batch, channels, height, width = (x := _fit(new, x, preprocessor)).shape
        # Flat, or ONNX Runtime would cancel the two Transposes, and then lack a cubic Resize.
        x = new.op("Transpose", new.op("Reshape", x, [batch, channels, -1]), perm=[0, 2, 1])
        x = new.op("Reshape", x, [batch, height, width, channels])
        new.op("Cast", new.op("Round", x), to=np.uint8)
    for node in new.nodes:
        node.attrs[LAYER] = 0
    return new.nodes


def _can_fold(node: gs.Node) -> bool:
    return is_op(node, "Conv") and node.attrs.get("group", 1) == 1 and is_weighted(node)


def _fold(graph: Graph, conv: gs.Node, gains: Array, order: Array) -> None:
    """Exact, since zero padding stays zero. An offset would not leave it so, and stays outside."""
    weights = conv.inputs[1].values
    graph.set_input(conv, 1, (weights * gains[:, None, None]).astype(weights.dtype)[:, order])


def _fit(new: Builder, x: gs.Variable, preprocessor: Preprocessor) -> gs.Variable:
    """Resize a frame, then crop or pad it, as the host would."""
    settings, layout = preprocessor.settings, preprocessor.layout
    batch, channels, height, width = x.shape
    left, top, new_width, new_height = preprocessor.rectangle(width, height)
    if settings.interpolation in _ANTIALIASED:  # which TensorRT's Resize cannot do
        for axis, size, scaled in ((3, width, new_width), (2, height, new_height)):
            identity = np.eye(size, dtype=np.float32)
            weights = resize_with_pillow(identity, size, scaled, settings.interpolation)
            x = new.op("Clip", new.op("Round", resample_axis(new, x, axis, weights)), 0.0, 255.0)
    elif (new_width, new_height) != (width, height):
        sizes = [batch, channels, new_height, new_width]
        x = new.op("Resize", x, None, None, sizes, **_RESIZES[settings.interpolation])
        x = new.op("Clip", x, 0.0, 255.0) if settings.interpolation == "cubic" else x
    before, size = np.array([top, left]), np.array([layout.height, layout.width])
    if (x.shape[2:] > size).any():
        starts = (-before).clip(min=0)
        x = new.op("Slice", x, starts.tolist(), (starts + size).tolist(), [2, 3])
    if (spare := size - x.shape[2:]).any():
        before = before.clip(min=0)
        x = new.op("Pad", x, [0, 0, *before, 0, 0, *(spare - before)], float(int(settings.pad)))
    return x


def _scale(
    new: Builder, x: gs.Variable, axis: int, order: Array, gains: Array, offsets: Array
) -> gs.Variable:
    shape = [-1 if each == axis else 1 for each in range(4)]
    if order[0]:
        x = new.op("Gather", x, order.tolist(), axis=axis)
    if (gains != 1).any():
        x = new.op("Mul", x, gains.astype(np.float32).reshape(shape))
    if offsets.any():
        x = new.op("Add", x, offsets.astype(np.float32).reshape(shape))
    return x
