"""The passes of a compilation that concern INT8."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Collection, Iterable, Mapping, Sequence

import msgspec

from jedic.compiler.compilation import Compilation, Extent, built_in
from jedic.compiler.verification import changing_the_results, rerun_source
from jedic.ir.digests import content_digest
from jedic.ir.nodes import STAGE, layer_of
from jedic.mapping import Assignment
from jedic.passes.dla.fitting import move_to_gpu
from jedic.passes.int8 import dequantizing
from jedic.passes.int8.calibration_data import CalibrationData, require_ranges, running_here
from jedic.passes.int8.post_training import keep_to_the_budget
from jedic.passes.int8.quantizer import Quantizer
from jedic.passes.int8.range_table import RangeTable, model_mark, weight_sizes
from jedic.passes.int8.scheme import RANGES, DeviceOf, int8_rules
from jedic.passes.int8.sensitivity import Sensitivity
from jedic.passes.partition.pins import layer_numbers
from jedic.search.operations import float_layers
from jedic.search.prices import BoardPrices
from jedic.wording import number_ranges

_log = logging.getLogger(__name__)


@built_in(Extent.NETWORK)
def dequantize(c: Compilation) -> None:
    """Make a quantized model a float graph and a table of ranges, if TensorRT is to take it."""
    stages, recalibrated = c.placed(), c.options.calibration is not None
    if not dequantizing.is_quantized(c.graph):
        return
    if all(stage.on_cpu for stage in stages) and not recalibrated:  # ONNX Runtime runs it as it is
        c.assignments = [msgspec.structs.replace(stage, precision="fp32") for stage in stages]
        return
    ranges, in_float, refusal = dequantizing.dequantize(c.graph)
    c.imported = RangeTable(ranges, () if recalibrated else in_float, "the model's own Q/DQ scales")
    int8 = bool(ranges) or recalibrated
    c.follow(replace(c.recipe, split=c.mapping.split), int8=int8)
    c.assignments = list(c.mapping.stages)
    if refusal:
        again = "recalibrated" if int8 else "runs in float; --calibration quantizes it again"
        c.report.warnings.append(
            f"TensorRT refuses this model's quantization, as {refusal}. So it was dequantized, "
            f"and {again}. Its results differ from the quantized model's."
        )
    rerun_source(c)


@built_in(Extent.NETWORK)
def read_calibration(c: Compilation) -> None:
    c.placed()
    options = c.options
    is_wanted = any(
        x is not None for x in (options.calibration, options.validation, options.max_loss)
    )
    if c.draft is not None and c.uses_int8:
        require_ranges(options, c.imported)
    elif c.draft is not None and is_wanted and not options.any_precision and not options.recipe:
        _log.warning("no stage is INT8, so nothing is quantized. For that, add: --precision int8")
    read_samples(c)


def read_samples(c: Compilation) -> None:
    """Do so only once, which is all that an iterator allows."""
    c.calibration = c.calibration or CalibrationData(c.graph, c.outline, c.options, c.bench)


@built_in(Extent.INT8)
def review(c: Compilation) -> None:
    """Check the accuracy of INT8, and add to the recipe the layers that must fall back to FP16."""
    stages, data, dla = c.placed(), c.calibration, c.target.dla
    with c.options.locating("fp16_fallback"):
        asked = c.recipe.fp16_fallback
        layers = None if asked is None else layer_numbers(c.graph, "--fp16-fallback", asked)
    if c.reviewed or data is None or not _can_quantize(c):
        return
    c.precedes(c.is_embedded, "embed")
    given, device_of = data.given_ranges(c.baseline.network, c.imported), _rules_in(stages)
    slow_dla = dla is not None and dla.slow_fp16
    quantizer = Quantizer(c.graph, device_of, data, given, c.recipe, slow_dla=slow_dla)
    c.reviewed = quantizer, {}  # so that the search can learn from a failure
    rules = {layer_of(node) or 0: x for node in c.graph.nodes if (x := device_of(node))}
    found = measure_sensitivity(c, sorted(set(rules.values()))) if data.checked_on else {}
    with running_here():
        own = _as_placed(found, rules)
        fallback = keep_to_the_budget(quantizer, own, _prices(c), layers, c.options, c.report)
    c.reviewed = quantizer, fallback
    c.recipe = replace(c.recipe, fp16_fallback=number_ranges(fallback))


@built_in(Extent.INT8)
def quantize(c: Compilation) -> None:
    """Calibrate and reconstruct the INT8 stages. What stays in FP16 goes where it is fastest."""
    if not _can_quantize(c) or c.table is not None:
        return
    if c.reviewed and content_digest(c.reviewed[0].graph) != content_digest(c.graph):
        c.reviewed = None
    review(c)  # if the list lacks it, or a pass has changed the graph since: none goes unchecked
    quantizer, fallback = c.needs(c.reviewed, "read_calibration")
    dla, network = c.recipe.dla(c.target), c.baseline.network
    with running_here(), changing_the_results(c, "the calibrated model's"):
        reasons = quantizer.fp16_nodes(fallback)
        if dla is not None and (leaving := _prices(c).cheaper_on_the_gpu(reasons)):
            why = {name: f"FP16 is slow on this DLA ({reasons[name]})" for name in leaving}
            c.assignments, moves = move_to_gpu(c.graph, c.assignments, dla, why)
            c.report.moves += moves
        device_of, is_real = _rules_in(c.assignments), c.draft is not None
        table = quantizer.apply(c.graph, device_of, fallback, c.report, weights=is_real)
    c.table = table._replace(mark=model_mark(network), sizes=weight_sizes(network))


def measure_sensitivity(c: Compilation, rules: Iterable[str]) -> Mapping[str, list[Sensitivity]]:
    data, baseline = c.needs(c.calibration, "read_calibration"), c.baseline
    given = data.given_ranges(baseline.network, c.imported)
    with running_here():
        for each in rules:
            baseline.measure_sensitivity(each, data, given)
    return baseline.sensitivities


def float_heads(c: Compilation) -> Collection[int]:
    """Return the layers that INT8 will leave in FP16, until their nodes say so themselves."""
    return () if RANGES in c.graph.metadata else float_layers(c.baseline.network)


def _can_quantize(c: Compilation) -> bool:
    """A run that writes nothing may lack the ranges, and then only estimates."""
    has_ranges = c.options.calibration is not None or bool(c.imported.ranges)
    return c.uses_int8 and (has_ranges or c.draft is not None)


def _as_placed(
    found: Mapping[str, Sequence[Sensitivity]], rules: Mapping[int, str]
) -> list[Sensitivity]:
    """Take each rounding by the `rules` of the layer that writes, or else of its last reader."""
    own = []
    for name, sensitivities in found.items():
        for each in sensitivities:
            layers = each.layers.intersection(rules)
            if layers and rules.get(each.source, rules[max(layers)]) == name:
                own.append(each._replace(layers=layers))
    return sorted(own)


def _rules_in(stages: Sequence[Assignment]) -> DeviceOf:
    return lambda node: int8_rules(stages[node.attrs[STAGE]]) if STAGE in node.attrs else None


def _prices(c: Compilation) -> BoardPrices:
    dla = c.recipe.dla(c.target)
    return BoardPrices(c.graph, c.assignments, c.baseline.costs, dla, fixed=c.recipe.strict)
