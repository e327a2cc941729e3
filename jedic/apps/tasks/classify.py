"""Image classification."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from jedic.apps.results import Ranking
from jedic.apps.tasks.application import Application
from jedic.apps.tasks.detector import sigmoid, softmax
from jedic.apps.tasks.embedded import TOP_CLASSES, TOP_SCORES
from jedic.apps.tasks.evidence import Signature, Tensors
from jedic.apps.tasks.graph_form import Nodes, Tail, Tensor
from jedic.apps.tasks.task import Classes, Reading
from jedic.errors import InputError

_SUM_SLACK = 0.01  # scores that add up to 1 within this are probabilities already
_IMAGENET_CLASSES = (1000, 1001)  # some exports put "background" first
_FEWEST_KEPT = 5  # for top-5 accuracy


def classify(model: Signature) -> list[Reading]:
    if (classes := _classes(model)) < 2:
        raise model.mismatch("a first output of batch x classes")
    # Any other vector could as well be an embedding.
    evidence, configuration = model.evidence, model.configuration
    is_darknet = evidence.darknet and not any(map(evidence.darknet.get, ("heads", "cut")))
    is_named = evidence.task == "classify" and evidence.classes in (0, classes)
    is_evident = len(model.outputs) == 1 and (
        is_darknet or is_named or classes in _IMAGENET_CLASSES
    )
    is_multi_label = configuration is not None and configuration.has_sigmoids
    decoder = Classes(activation="sigmoid" if is_multi_label and not model.ends_in(0) else "auto")
    return [Reading(decoder, {"resize": "crop"}, bool(is_evident))]


def _classes(model: Signature) -> int:
    sizes = model.shapes[0][1:]
    return max(sizes) if sizes and max(sizes) == math.prod(sizes) else 0


class Classify(Application):
    """One score for each class."""

    kind = "classification"
    decoder: Classes

    def setup(self) -> None:
        self.require("top", 1, 10**9)
        self.classes, self._output = _classes(self.model), self.model.outputs[0].name
        self._may_be_raw = self.decoder.activation == "auto" and not self.model.ends_in(0)
        is_multi_label = self.decoder.activation == "sigmoid" or self.model.ends_in(0) == "Sigmoid"
        self.is_shift_invariant = not is_multi_label
        top, embedding = self.decoder.top, self.task.embedding
        if embedding is not None and 0 < embedding.top_k < min(top, self.classes):
            raise InputError(
                f"top cannot be {top}: this bundle keeps its best {embedding.top_k} classes.",
                f"Compile it with --top-k {top}.",
            )

    def postprocess(self, placement: Any, outputs: Tensors) -> Ranking:
        if self._has_tail:
            kept = np.s_[0, : self.decoder.top]
            return Ranking(outputs[TOP_CLASSES][kept].astype(int), outputs[TOP_SCORES][kept].copy())
        scores = raw = outputs[self._output].ravel().astype(np.float32)
        if self.decoder.activation == "sigmoid":
            scores = sigmoid(raw.clip(min=-80))
        elif self._may_be_raw and (raw.min() < 0 or abs(raw.sum() - 1) > _SUM_SLACK):
            scores = softmax(raw)
        best = np.argsort(-scores, kind="stable")[: self.decoder.top]
        return Ranking(best, scores[best])

    def decode_in_graph(self, new: Nodes) -> Tensor:
        op, raw = new.op, new.reshaped(new.floats(new.output(self._output)), -1)
        if not self._may_be_raw:
            return op("Sigmoid", raw) if self.decoder.activation == "sigmoid" else raw
        excess = op("Abs", op("Sub", op("ReduceSum", raw, [1]), 1.0))
        is_negative = op("Less", op("ReduceMin", raw, axes=[1]), 0.0)
        is_raw = op("Or", is_negative, op("Greater", excess, _SUM_SLACK))
        return op("Where", is_raw, op("Softmax", raw, axis=1), raw)

    def tail(self, new: Nodes, top_k: int | None) -> Tail:
        top_k = min(top_k or max(self.decoder.top, _FEWEST_KEPT), self.classes)
        best, classes = new.ops("TopK", 2, self.decode_in_graph(new), [top_k])
        outputs = {TOP_SCORES: best, TOP_CLASSES: new.op("Cast", classes, to=np.int32)}
        return Tail(outputs, top_k, options={"top": min(self.decoder.top, top_k)})
