"""The tails of --embed: few values of fixed shapes, from operators that every TensorRT parses."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.apps import Application
from jedic.apps.tasks import embedding as names
from jedic.apps.tasks.centernet import CenterNet
from jedic.apps.tasks.classify import SUM_SLACK, Classify
from jedic.apps.tasks.darknet import Yolo
from jedic.apps.tasks.dense import Segment
from jedic.apps.tasks.evidence import ends_in
from jedic.apps.tasks.table import TableDetector
from jedic.ir import Graph
from jedic.ir.nodes import is_op, producer
from jedic.passes.embed.columns import Columns, Decoded
from jedic.passes.embed.grids import decode_heads, decode_peaks
from jedic.passes.embed.hoisting import Rows
from jedic.passes.embed.tables import decode_table, needs_choosing

USUAL_CANDIDATES = 1000
_FEWEST_CLASSES = 5  # for top-5 accuracy


class Tail(NamedTuple):
    outputs: dict[str, gs.Tensor]  # by the names that they are to have
    top_k: int = 0
    leaves_out_candidates: bool = False
    spare: Sequence[gs.Tensor] = ()  # the model's outputs, where they are kept to find those


def build_tail(columns: Columns, graph: Graph, app: Application, top_k: int | None) -> Tail | None:
    """Return None where the model's outputs are as small as they can be made."""
    if isinstance(app, Classify):
        return _best_classes(columns, graph.outputs[0], app, top_k)
    if isinstance(app, Segment):
        return _class_map(columns, graph.outputs[0], app)
    top_k = top_k or USUAL_CANDIDATES
    if isinstance(app, Yolo):
        return best_candidates(columns, decode_heads(columns, graph, app), top_k)
    if isinstance(app, CenterNet):
        return best_candidates(columns, decode_peaks(columns, graph, app), top_k)
    if isinstance(app, TableDetector) and needs_choosing(app, graph.inputs[0].shape[0], top_k):
        tail = best_candidates(columns, decode_table(columns, graph, app), top_k)
        if app.prototypes is not None:
            tail.outputs[app.prototypes] = graph.tensor(app.prototypes)
        return tail
    return None


def best_candidates(columns: Columns, decoded: Decoded, top_k: int) -> Tail:
    """Choose pairs of a box and a class, and decode only those.

    The K best pairs lie among the K boxes with the best top scores, so two small sorts do the work
    of one over all pairs. One score more than K tells the host whether K were enough.
    """
    op, new, (_, classes, boxes) = columns.op, columns.new, decoded.scores.shape
    each_class = classes > 1 and not decoded.best_class
    pairs = boxes * (classes if each_class else 1)
    top_k = min(top_k, pairs)
    best = columns.reshaped(columns.largest(decoded.scores), -1)
    scores, index = new.ops("TopK", 2, best, [min(top_k + 1, boxes)])
    if each_class:
        among = Rows(new, index, columns.is_new).of(decoded.scores, 2)
        among = columns.reshaped(columns.transposed(among), -1)
        scores, pair = new.ops("TopK", 2, among, [min(top_k + 1, pairs)])
        pair = columns.take(pair, 0, top_k)
        place = op("Div", pair, classes)
        label = op("Sub", pair, op("Mul", place, classes))
        index = op("GatherElements", index, place, axis=1)
    rows = Rows(new, chosen := columns.take(index, 0, top_k), columns.may_move)
    if decoded.classes is not None:
        label = rows.of(decoded.classes, 2)
    elif not each_class:
        label = op("ArgMax", Rows(new, chosen, columns.is_new).of(decoded.scores, 2), axis=1)

    last = columns.take(scores, 0, top_k), columns.floats(label)
    table = columns.join(rows.of(decoded.corners, 2), *(columns.reshaped(x, 1, -1) for x in last))
    outputs = {names.CANDIDATES: op("Transpose", table, perm=[0, 2, 1]), names.TOP_SCORES: scores}
    if decoded.masks is not None:
        outputs[names.MASK_WEIGHTS] = op("Transpose", rows.of(decoded.masks, 2), perm=[0, 2, 1])
    if decoded.keypoints is not None:
        outputs[names.KEYPOINTS] = op("Transpose", rows.of(decoded.keypoints, 3), perm=[0, 3, 1, 2])
    if decoded.angles is not None:
        outputs[names.ANGLES] = columns.reshaped(rows.of(decoded.angles, 2), -1)
    return Tail(outputs, top_k, top_k < pairs)


def probabilities(columns: Columns, output: gs.Tensor, app: Classify) -> gs.Tensor:
    op, scores = columns.op, columns.reshaped(columns.floats(output), -1)
    if not ends_in(app.model, 0):
        excess = op("Abs", op("Sub", op("ReduceSum", scores, [1]), 1.0))
        is_negative = op("Less", op("ReduceMin", scores, axes=[1]), 0.0)
        is_raw = op("Or", is_negative, op("Greater", excess, SUM_SLACK))
        scores = op("Where", is_raw, op("Softmax", scores, axis=1), scores)
    return scores


def _best_classes(columns: Columns, output: gs.Tensor, app: Classify, top_k: int | None) -> Tail:
    op, scores = columns.op, probabilities(columns, output, app)
    top_k = min(top_k or max(app.options["top"], _FEWEST_CLASSES), app.classes)
    best, classes = columns.new.ops("TopK", 2, scores, [top_k])
    classes = op("Cast", classes, to=np.int32)
    return Tail({names.TOP_SCORES: best, names.TOP_CLASSES: classes}, top_k)


def _class_map(columns: Columns, output: gs.Tensor, app: Segment) -> Tail | None:
    if not (count := app.classes or _chosen_among(output)):
        return None
    sizes, axis = list(output.shape), 3 if app.layout.channels_last else 1
    if len(sizes) == 4 and sizes.pop(axis) > 1:
        classes = columns.op("ArgMax", output, axis=axis, keepdims=0)
    else:
        classes = columns.reshaped(output, *sizes[1:])
        classes = columns.op("Greater", classes, float(app.level)) if app.classes else classes
    dtype = np.uint8 if count <= 256 else np.int32
    return Tail({names.CLASS_MAP: columns.op("Cast", classes, to=dtype)})


def _chosen_among(classes: gs.Tensor) -> int:
    """Return from how many classes the model's own ArgMax has chosen, or 0."""
    node = producer(classes)
    while node is not None and is_op(node, "Cast", "Reshape", "Squeeze", "Transpose", "Unsqueeze"):
        node = producer(node.inputs[0])
    if node is None or not is_op(node, "ArgMax"):
        return 0
    return int(node.inputs[0].shape[node.attrs.get("axis", 0)])
