"""The steps of a compilation that concern FP16 and INT8."""

from __future__ import annotations

import logging
from typing import Sequence

import onnx_graphsurgeon as gs

from jedic.compiler.frames import Frame, FrameReader
from jedic.compiler.options import Options
from jedic.compiler.quantizing import Quantizer
from jedic.compiler.stages import int8_rules
from jedic.compiler.tables import Table, check_table_fits, model_mark, read_table
from jedic.errors import InputError, JedicError
from jedic.ir import Graph
from jedic.ir.nodes import PRECISION, STAGE, Array, layer_of
from jedic.ir.work import macs
from jedic.mapping import Assignment
from jedic.passes.overflows import FP16_MAX, find_index_arithmetic, find_overflows
from jedic.runtime.manifest import Lift, Report
from jedic.runtime.sessions import CannotLoad

_OVERFLOW_FRAMES, _OVERFLOW_MACS = 8, 1e11  # the most that the search for overflows runs

_log = logging.getLogger(__name__)


class Precision:
    """Reads the calibration inputs at once, so that a bad one fails before any long work.

    `imported` is the table that a Q/DQ model brought.
    """

    def __init__(
        self,
        graph: Graph,
        imported: Table,
        reader: FrameReader,
        options: Options,
        report: Report,
    ) -> None:
        self._reader, self._options, self._report = reader, options, report
        self._imported = imported
        self._cached = read_table(options.calibration, graph)
        self._mark: str | None = None
        self._calibration: list[Frame] = []
        self._validation: list[Frame] = []
        if options.calibration is not None and self._cached is None:
            self._calibration = self._reader.collect("--calibration", options.calibration)
        if options.validation is not None:
            self._validation = self._reader.collect("--validation", options.validation)

    def check_cache(self, graph: Graph) -> None:
        """Call this on the simplified graph, before it is rewritten for the DLA."""
        self._mark = model_mark(graph)
        if self._cached is not None:
            check_table_fits(self._cached, graph)

    def keep_overflows_in_fp32(
        self, graph: Graph, stages: Sequence[Assignment], sample: dict[str, Array] | None
    ) -> None:
        """Judge by real frames where there are any, else by `sample`, else by the weights alone."""
        nodes = [
            node
            for node in graph.nodes
            if STAGE in node.attrs
            and PRECISION not in node.attrs
            and stages[node.attrs[STAGE]].precision != "fp32"
            and not stages[node.attrs[STAGE]].on_cpu
        ]
        narrow = {id(node) for node in nodes}
        affordable = min(int(_OVERFLOW_MACS // (sum(map(macs, nodes)) or 1)), _OVERFLOW_FRAMES)
        real = (self._calibration or self._validation)[: max(affordable, 1)]
        frames = [inputs for inputs, _ in self._reader.batches(real)] or (
            [sample] if sample else []
        )
        try:
            found = find_overflows(graph, nodes, frames if nodes else (), self._options.libraries)
        except JedicError:  # a custom operator that ONNX Runtime lacks
            found = find_overflows(graph, nodes, ())
        if found:
            _, name, size = max(found, key=lambda entry: entry[2])
            reason = f"would overflow FP16 ({name} reaches {size:.3g}; FP16 ends at {FP16_MAX:g})"
            self._keep_in_fp32([node for node, _, _ in found], reason)

        if counting := [node for node in find_index_arithmetic(graph.nodes) if id(node) in narrow]:
            reason = "they hold indices as floats, and FP16 has whole numbers only up to 2048"
            self._keep_in_fp32(counting, reason)

    def _keep_in_fp32(self, nodes: Sequence[gs.Node], reason: str) -> None:
        for node in nodes:
            node.attrs[PRECISION] = "fp32"
        layers = sorted({layer_of(node) or 0 for node in nodes})
        self._report.lifts.append(Lift(layers=layers, to="fp32", reason=reason))

    def quantize(self, graph: Graph, stages: Sequence[Assignment]) -> Table:
        """Give the graph its scheme. Return the table to store as a calibration cache."""

        def device_of(node: gs.Node) -> str | None:
            return int8_rules(stages[node.attrs[STAGE]]) if STAGE in node.attrs else None

        given = self._cached or self._imported
        given = given._replace(ranges={**given.ranges, **self._imported.ranges})
        quantizer = Quantizer(graph, device_of, self._reader, self._options, self._report)
        try:
            table = quantizer.quantize(given, self._calibration, self._validation)
        except CannotLoad as error:
            raise InputError(
                f"INT8 is calibrated and checked by running the model here, but {error.message}",
                "Give a custom operator's library with --plugin, or calibrate from a cache alone.",
            ) from None
        return table._replace(mark=self._mark)


def check_int8_options(options: Options, stages: Sequence[Assignment], *, has_scales: bool) -> None:
    if options.max_loss is not None and not options.max_loss >= 0:
        raise InputError(f"--max-loss cannot be {options.max_loss}.", "Give 0 or more, like 0.01.")
    if any(stage.precision == "int8" for stage in stages):
        if options.calibration is None and not has_scales:
            raise InputError(
                "INT8 needs to know the range of each tensor.",
                "Add --calibration with a folder of images, or a TensorRT calibration cache.",
            )
    elif any(x is not None for x in (options.calibration, options.validation, options.max_loss)):
        _log.warning("no stage is INT8, so nothing is quantized. For that, add: --precision int8")
