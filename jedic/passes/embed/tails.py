"""The tails of --embed: few values of fixed shapes, from operators that every TensorRT parses."""

from __future__ import annotations

from typing import Callable

import onnx_graphsurgeon as gs

from jedic.apps.tasks import embedded as names
from jedic.apps.tasks.graph_form import Candidates, Tail
from jedic.ir import Builder, Graph
from jedic.ir.nodes import is_op, producer
from jedic.passes.embed.columns import Columns
from jedic.passes.embed.hoisting import Rows


class TailBuilder(Columns):
    """What an application writes the graph form of its decoder with."""

    def __init__(self, graph: Graph, new: Builder, may_move: Callable[[gs.Node], bool]) -> None:
        super().__init__(new, may_move)
        self.output: Callable[[str], gs.Tensor] = graph.tensor

    def best_candidates(self, decoded: Candidates, top_k: int | None) -> Tail:
        """Choose pairs of a box and a class, and decode only those.

        The K best pairs lie among the K boxes with the best top scores, so two small sorts do the
        work of one over all pairs. One score more than K tells the host whether K were enough.
        """
        op, new, (_, classes, boxes) = self.op, self.new, decoded.scores.shape
        each_class = classes > 1 and not decoded.best_class
        pairs = boxes * (classes if each_class else 1)
        top_k = min(top_k or names.USUAL_CANDIDATES, pairs)
        best = self.reshaped(self.largest(decoded.scores), -1)
        scores, index = new.ops("TopK", 2, best, [min(top_k + 1, boxes)])
        if each_class:
            among = Rows(new, index, self.is_new).of(decoded.scores, 2)
            among = self.reshaped(self.transposed(among), -1)
            scores, pair = new.ops("TopK", 2, among, [min(top_k + 1, pairs)])
            pair = self.take(pair, 0, top_k)
            place = op("Div", pair, classes)
            label = op("Sub", pair, op("Mul", place, classes))
            index = op("GatherElements", index, place, axis=1)
        rows = Rows(new, chosen := self.take(index, 0, top_k), self.may_move)
        if decoded.classes is not None:
            label = rows.of(decoded.classes, 2)
        elif not each_class:
            label = op("ArgMax", Rows(new, chosen, self.is_new).of(decoded.scores, 2), axis=1)

        last = self.take(scores, 0, top_k), self.floats(label)
        table = self.join(rows.of(decoded.corners, 2), *(self.reshaped(x, 1, -1) for x in last))
        outputs = {
            names.CANDIDATES: op("Transpose", table, perm=[0, 2, 1]),
            names.TOP_SCORES: scores,
        }
        if decoded.masks is not None:
            outputs[names.MASK_WEIGHTS] = op("Transpose", rows.of(decoded.masks, 2), perm=[0, 2, 1])
        if decoded.keypoints is not None:
            outputs[names.KEYPOINTS] = op(
                "Transpose", rows.of(decoded.keypoints, 3), perm=[0, 3, 1, 2]
            )
        if decoded.angles is not None:
            outputs[names.ANGLES] = self.reshaped(rows.of(decoded.angles, 2), -1)
        return Tail(outputs, top_k, top_k < pairs)

    @staticmethod
    def chosen_among(classes: gs.Tensor) -> int:
        """Return from how many classes the model's own ArgMax has chosen, or 0."""
        node = producer(classes)
        while node is not None and is_op(
            node, "Cast", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
        ):
            node = producer(node.inputs[0])
        if node is None or not is_op(node, "ArgMax"):
            return 0
        return int(node.inputs[0].shape[node.attrs.get("axis", 0)])
