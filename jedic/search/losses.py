"""Estimate what a mapping loses in INT8, from the sensitivity of its layers."""

from __future__ import annotations

import math
from typing import Iterable, Mapping, NamedTuple, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.bundle.report import Accuracy
from jedic.ir.nodes import layer_of
from jedic.passes.int8.accuracy import deciding
from jedic.passes.int8.scheme import int8_rules
from jedic.passes.int8.sensitivity import Sensitivity
from jedic.passes.partition.stages import StageGraph

# Until a mapping has been checked. It is hopeful, so that it rules out only the hopeless.
FIRST_GUESS = 0.25


class LossModel(NamedTuple):
    """The layers' noises add up, and the loss grows with the amplitude of their sum."""

    noise: Mapping[str, Array] = {}  # of each layer, by whose rules quantize it: "gpu" or "dla"
    loss_at_one: float = 0.0  # of noise
    budget: float = math.inf

    def corrected(self, noise: float, checked: Accuracy) -> LossModel:
        """A loss that few samples happen not to show is taken at a part of what they allow."""
        found = deciding(checked)
        loss = max(found.loss, (found.interval or (0, 0))[1] / 4)
        budget = math.inf if found.budget is None else found.budget
        return LossModel(self.noise, loss / math.sqrt(noise or 1), budget)

    def noise_of(self, stages: Sequence[StageGraph]) -> float:
        rules = {layer_of(node): int8_rules(x) for graph, x in stages for node in graph.nodes}
        known = ((i, x) for i, x in rules.items() if x in self.noise and i is not None)
        return float(sum(self.noise[x or ""][layer] for layer, x in known))

    def loss(self, noise: float) -> float:
        return self.loss_at_one * math.sqrt(max(noise, 0))

    @property
    def most_noise(self) -> float:
        return (self.budget / self.loss_at_one) ** 2 if self.loss_at_one else math.inf


LOSSLESS = LossModel()


def by_layer(sensitivities: Iterable[Sensitivity], layers: int) -> Array:
    """Share each noise out among the layers that must leave INT8 for it to stop."""
    noise = np.zeros(layers)
    for each in sensitivities:
        noise[list(each.layers)] += each.noise / max(len(each.layers), 1)
    return noise
