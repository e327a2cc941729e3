"""Convert JEDI's layer numbers: tkDNN's for darknet and CenterNet, TensorRT's for ONNX."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Iterable, NamedTuple, Sequence

from jedic.errors import InputError, Unavailable
from jedic.files import utf8_path
from jedic.ir import Graph
from jedic.ir.nodes import layer_of, producer, writes
from jedic.jedi.config import Settings
from jedic.mapping import Cut, Mapping
from jedic.models.darknet.tkdnn_layers import tkdnn_layers
from jedic.runtime.tensorrt.library import RTX, TENSORRT, Library, open_library

log = logging.getLogger(__name__)


class JediLayer(NamedTuple):
    """One of JEDI's layers."""

    layer: int  # of ours, that it lies in or follows
    tensor: str | None  # the last that it computes, if any


class Numbering:
    def __init__(self, settings: Settings, graph: Graph) -> None:
        self._settings, self._graph = settings, graph

    @cached_property
    def steps(self) -> list[JediLayer]:
        """Worked out only when needed, as an ONNX model's take TensorRT."""
        if self._settings.is_onnx:
            return _parsed_steps(self._settings, self._graph)
        return [JediLayer(step.layer, step.tensor) for step in tkdnn_layers(self._graph)]

    def mapping(self) -> Mapping:
        """Return the stages and their cuts, less any stage that has nothing to compute here."""
        stages, points = self._settings.stages, self._settings.cut_points
        inner = points[: len(stages) - 1]
        if len(points) == len(stages) and isinstance(points[-1], int):
            self._check_end(points[-1], inner)
        cuts = [point if isinstance(point, Cut) else self._cut(point) for point in inner]
        numbers = [point for point in inner if isinstance(point, int)]
        if not numbers or numbers != inner:
            return Mapping(tuple(stages), tuple(cuts))

        kept = []
        for stage, (start, end) in enumerate(zip([-1, *numbers], [*numbers, len(self.steps)])):
            if any(step.tensor for step in self.steps[start + 1 : end + 1]):
                kept.append(stage)
            else:
                log.info("stage %d is left out: none of its layers computes anything here.", stage)
        return Mapping(tuple(stages[n] for n in kept), tuple(cuts[n] for n in kept[:-1]))

    def layers_in(self, spans: Iterable[range]) -> list[int]:
        """Return our layers that have any of these numbers."""
        steps = (step for span in spans for step in self.steps[span.start : span.stop])
        return sorted({step.layer for step in steps if step.tensor})

    def layer_at(self, cut: Cut) -> int:
        source = None if cut.tensor is None else producer(self._graph.tensor(cut.tensor))
        return (cut.layer if source is None else layer_of(source)) or 0

    def _cut(self, point: int) -> Cut:
        if point >= len(self.steps) - 1:
            raise self._settings.group.fault(
                "cut_points",
                f"has {point} before its last item, but in JEDI's numbering {self._graph.name} "
                f"ends at {len(self.steps) - 1}.",
                "Each is the last layer of its stage.",
            )
        step, following = self.steps[point : point + 2]
        if not self._settings.is_onnx and step.layer != following.layer:
            return Cut(layer=step.layer)
        computed = [step.tensor for step in self.steps[: point + 1] if step.tensor]
        return Cut(tensor=computed[-1]) if computed else Cut(layer=0)

    def _check_end(self, end: int, inner: Sequence[int | Cut]) -> None:
        group, is_onnx = self._settings.group, self._settings.is_onnx
        if is_onnx and not any(isinstance(point, int) for point in inner):
            return
        last = len(self.steps) - 1
        if not is_onnx and end < last:
            raise group.fault(
                "cut_points",
                f"ends at {end}, but in JEDI's numbering {self._graph.name} ends at {last}.",
                "JEDI counts each activation as a layer. Check that this is the right network.",
            )
        if is_onnx and end != last and end < 10 * last:  # a huge number stands for the end
            log.warning(
                "%s: cut_points ends at %d, but this TensorRT's parser ends at %d, so the other "
                "cuts may have shifted too. Check them, or write each as tensor:NAME.",
                group.where("cut_points"), end, last,
            )  # fmt: skip


def _parsed_steps(settings: Settings, graph: Graph) -> list[JediLayer]:
    layers = {t.name: layer_of(node) for node in graph.nodes for t in writes(node)}
    library, steps, layer = _any_tensorrt(settings), [], 0
    log.info(
        "layers are counted by the parser of %s %s; other versions may count differently.",
        library.title, library.trt.__version__,
    )  # fmt: skip
    for outputs in _parse(library, settings.existing("onnx_file_path")):
        known = [name for name in outputs if layers.get(name) is not None]
        layer = (layers[known[0]] or 0) if known else layer
        steps.append(JediLayer(layer, known[0] if known else None))
    return steps


def _any_tensorrt(settings: Settings) -> Library:
    for module in (TENSORRT, RTX):
        with suppress(Unavailable):
            library = open_library(module)
            library.new_builder()  # the full TensorRT has none without a GPU
            return library
    keys = [key for key, spans in settings.ranges.items() if spans]
    raise settings.group.fault(
        keys[0] if keys else "cut_points",
        "counts the layers that TensorRT's parser makes of an ONNX model, and TensorRT is not "
        "available here.",
        "Run this on the board, or get a parser that needs no GPU: pip install tensorrt-rtx",
        "Or drop ranges, and write each cut as tensor:NAME or layerN: jedic inspect MODEL --all",
    )


def _parse(library: Library, model: Path) -> list[list[str]]:
    """Return the names of each parsed layer's outputs."""
    builder = library.new_builder()
    network = builder.create_network(library.network_flags())
    parser = library.trt.OnnxParser(network, library.log.logger)
    with library.log.listening(), utf8_path(model) as name:
        if not parser.parse_from_file(name):
            reason = parser.get_error(0).desc().strip() if parser.num_errors else "no reason given"
            raise InputError(
                f"{library.title} cannot parse {model}, to count its layers: {reason}",
                "Write each cut as tensor:NAME or layerN. See: jedic inspect MODEL --all",
            )
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    outputs = [[layer.get_output(n) for n in range(layer.num_outputs)] for layer in layers]
    return [[tensor.name for tensor in tensors if tensor is not None] for tensors in outputs]
