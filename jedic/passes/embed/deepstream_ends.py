"""The ends that DeepStream needs: floats as it writes them, and what its stock parsers read."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.apps import Application, Detector
from jedic.apps.tasks import embedded as names
from jedic.apps.tasks.detector import as_detector
from jedic.apps.tasks.preprocessing import Preprocessor, Rectangle
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.ir.nodes import PRECISION, is_op
from jedic.passes.embed.ends import name_outputs
from jedic.passes.embed.tails import TailBuilder
from jedic.passes.int8.scheme import RANGES


class Feed(NamedTuple):
    """What DeepStream writes: float32 NCHW of this size, as `scale` * (pixel - `offsets`)."""

    width: int
    height: int
    scale: float
    offsets: list[float]
    place: Rectangle  # where that image lies in the network's input


def feed_of(app: Application) -> Feed:
    """DeepStream cannot crop, so it is asked for the size before cropping."""
    own, embedding = app.preprocessor, app.task.embedding
    size = own.layout.width, own.layout.height
    network = Preprocessor(own.settings, app.layout, "float32")
    place = 0, 0, *size
    if embedding is not None and embedding.frame_size is not None:
        place = network.rectangle(*size)
    elif own.settings.resize.endswith("crop"):
        place = network.rectangle(*size)
        size = place[2:]
    return Feed(*size, float(own.gains[0]), (0.0 - own.offsets / own.gains).tolist(), place)


def needs_head(app: Application, dtype: str) -> bool:
    own = app.preprocessor
    is_whole = feed_of(app)[:2] == (own.layout.width, own.layout.height)
    is_plain = dtype == "float32" and not own.layout.channels_last and len(set(own.gains)) == 1
    return not (is_whole and is_plain)


def add_head(graph: Graph, app: Application) -> None:
    """Make the input the feed, and do in the graph what DeepStream cannot."""
    entry, own, feed = graph.inputs[0], app.preprocessor, feed_of(app)
    layout, dtype = own.layout, np.dtype(entry.dtype)
    if all(is_op(reader, "Cast") for reader in entry.outputs):  # TensorRT has no bytes inside
        dtype = np.dtype(np.float32)
    entry.dtype = np.dtype(np.float32)
    entry.shape = [entry.shape[0], layout.channels, feed.height, feed.width]
    with graph.insert_after(entry) as new:
        x = entry
        if feed[:2] != (layout.width, layout.height):
            starts = [-feed.place[1], -feed.place[0]]
            if min(starts) < 0:
                raise InputError(
                    "crop_base is smaller than the input.", "Compile with a larger one."
                )
            ends = [starts[0] + layout.height, starts[1] + layout.width]
            x = new.op("Slice", x, starts, ends, [2, 3])
        if len(set(own.gains)) > 1:
            x = new.op("Mul", x, (own.gains / feed.scale).astype(np.float32).reshape(1, -1, 1, 1))
        x = new.op("Transpose", x, perm=[0, 2, 3, 1]) if layout.channels_last else x
        if dtype != np.float32:
            x = new.op("Cast", x if dtype.kind == "f" else new.op("Round", x), to=dtype.type)
    _keep_in_fp32(new.nodes)
    if entry.name in (ranges := graph.metadata.get(RANGES, {})):
        ranges[x.name] = ranges.pop(entry.name)


def add_tail(graph: Graph, app: Application) -> None:
    """End in a classifier's probabilities, or in the outputs of NvDsInferParseCustomTfSSD."""
    with graph.append(layer="decode") as new:
        columns = TailBuilder(graph, new, lambda node: any(node is own for own in new.nodes))
        if (detector := as_detector(app)) is None:
            outputs = {"class_probabilities": new.op("Identity", _classes(columns, app))}
        else:
            rows = _candidates(columns, detector)
            if detector.options.get("nms", 1) >= 1:  # nvinfer's own limit is for each class
                most = min(detector.options["max_detections"], rows.shape[1])
                rows = columns.take(rows, 0, most)
            outputs = _detections(columns, rows, feed_of(app).place)
    _keep_in_fp32(new.nodes)
    name_outputs(graph, outputs)
    graph.refresh()


def _keep_in_fp32(nodes: Sequence[gs.Node]) -> None:
    """FP16 would round pixels and boxes. In a DLA stage, this also gives the nodes to the GPU."""
    for node in nodes:
        node.attrs[PRECISION] = "fp32"


def _has_tail(app: Application) -> bool:
    return app.task.embedding is not None and app.task.embedding.has_tail


def _classes(columns: TailBuilder, app: Application) -> gs.Tensor:
    if not _has_tail(app):
        return app.decode_in_graph(columns)
    # The best few go back to their places, and the others are 0.
    scores, classes = (
        columns.reshaped(columns.floats(columns.output(name)), -1, 1)
        for name in (names.TOP_SCORES, names.TOP_CLASSES)
    )
    places = np.arange(app.classes, dtype=np.float32).reshape(1, 1, -1)
    spread = columns.op("Mul", scores, columns.floats(columns.op("Equal", classes, places)))
    return columns.op("ReduceMax", spread, axes=[1], keepdims=0)


def _candidates(columns: TailBuilder, app: Detector) -> gs.Tensor:
    if _has_tail(app):
        return columns.output(names.CANDIDATES)
    if not app.has_fixed_rows:
        raise InputError(
            "DeepStream needs as many boxes for every image, and this model chooses how many.",
            "Export it without its NMS, and compile that.",
        )
    boxes = app.decode_in_graph(columns)._replace(masks=None, keypoints=None)
    return columns.best_candidates(boxes, None).outputs[names.CANDIDATES]


def _detections(columns: TailBuilder, rows: gs.Tensor, place: Rectangle) -> dict[str, gs.Tensor]:
    """Boxes are top, left, bottom and right, as fractions of the feed."""
    op, (left, top, new_width, new_height) = columns.op, place
    boxes = op("Gather", rows, [1, 0, 3, 2], axis=2)
    boxes = op("Sub", boxes, np.array([[[top, left] * 2]], np.float32)) if left or top else boxes
    return {
        "detection_boxes": op("Div", boxes, np.array([[[new_height, new_width] * 2]], np.float32)),
        "detection_scores": columns.reshaped(columns.take(rows, 4, 5, axis=2), -1),
        "detection_classes": columns.reshaped(columns.take(rows, 5, 6, axis=2), -1),
    }
