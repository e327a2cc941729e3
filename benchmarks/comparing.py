"""Whether `jedic compare` names the right layers: of a planted fault, and to take out of INT8."""

from __future__ import annotations

import time
from typing import Any, Collection

import numpy as np

import jedic
from benchmarks.int8 import CLASSIFIERS, Model, run_trials, source_of
from benchmarks.settings import Settings
from jedic.apps.io.listing import list_files
from jedic.passes.int8.dequantizing import dequantize, is_quantized
from jedic.passes.int8.scheme import is_weighted

_NAMING, _DRAWS = 20, 2  # pictures by which layers are named; random choices of as many


def measure(settings: Settings) -> None:
    """`--only` takes a model's name, perhaps with `:faults` or `:lifting`."""
    run_trials(settings, _Trial, ("faults", "lifting"))


def with_fault(graph: jedic.Graph, layer: int, share: float) -> jedic.Graph:
    """Return a copy in which a layer's weights have noise of this share of their size."""
    faulty = graph.copy()
    node = next(filter(is_weighted, faulty.layer(layer).nodes))
    weights = node.inputs[1].values
    noise = np.random.default_rng(layer).normal(0, share, weights.shape)
    faulty.set_input(node, 1, (weights * (1 + noise)).astype(weights.dtype))
    return faulty


class _Trial:
    def __init__(self, name: str, model: Model, settings: Settings) -> None:
        self._name, self._options, self._scratch = name, model.options, settings.scratch
        self._graph = jedic.load(source_of(name, model, settings))
        if is_quantized(self._graph):
            dequantize(self._graph)
        self._coco = settings.data / "coco"
        self._pictures = list_files([self._coco / "val2017"])
        self._weighted = [x.index for x in self._graph.layers if any(map(is_weighted, x.nodes))]
        self._split = "gpu" if name in CLASSIFIERS else "dla"

    def _int8(self, fallback: Collection[int], name: str = "int8") -> jedic.Bundle:
        """Nothing falls back but what is asked to."""
        return jedic.compile(
            self._graph,
            target="orin",
            split=self._split,
            precision="int8",
            calibration=self._coco / "calibration",
            fp16_fallback=[*fallback],
            max_loss=1,
            output=self._scratch / f"{name}.jedic",
            **self._options,
        )

    def _compare(self, a: Any, b: Any, pictures: slice) -> Any:
        return jedic.compare(a, b, self._pictures[pictures], **self._options)

    def faults(self) -> None:
        """A slight one against the model, and a larger one against its INT8 bundle."""
        layers = [self._weighted[int(len(self._weighted) * x)] for x in (0.1, 0.5, 0.9)]
        for other, share in ((self._graph, 0.01), (self._int8(()), 0.2)):
            found = [
                self._compare(with_fault(self._graph, layer, share), other, slice(2)).worst_layers
                for layer in layers
            ]
            kind = "the model" if other is self._graph else "its INT8 bundle"
            print(f"{self._name}: faults of {share:.0%} in {layers}, against {kind}: {found}")

    def lifting(self) -> None:
        plain = self._int8(())
        start = time.perf_counter()
        found = self._compare(self._graph, plain, slice(_NAMING))
        seconds, named = time.perf_counter() - start, found.worst_layers
        in_int8 = [x.index for x in plain.manifest.report.layers if x.precision == "int8"]
        others = sorted(set(self._weighted).intersection(in_int8).difference(named))
        random = np.random.default_rng(0)
        drawn = [random.choice(others, len(named), replace=False).tolist() for _ in range(_DRAWS)]
        cells = []
        for layers in ((), named, *drawn):
            bundle = self._int8(layers, "lifted") if layers else plain
            scored = self._compare(self._graph, bundle, slice(_NAMING, None))
            cells.append(f"{scored.agreement:.3f}, {min(x.snr_db for x in scored.outputs):.1f} dB")
        print(
            f"| {self._name} | {len(named)} | {' | '.join(cells)} | {seconds:.0f} s |", found.cause
        )
