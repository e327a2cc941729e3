"""The steps of a compilation that decide where each node runs."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

from jedic.compiler.layer_options import tag_layers
from jedic.compiler.options import Options
from jedic.compiler.planning import choose_dla, choose_mapping
from jedic.compiler.tables import Table
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.mapping import Assignment
from jedic.passes.cutting import equal_cuts, tag_stages
from jedic.passes.dla import fit_to_dla
from jedic.passes.dla.fallback import PINNED
from jedic.passes.int8.dequantizing import dequantize, is_quantized
from jedic.passes.layer_norm import expand_layer_norms
from jedic.runtime.manifest import Move, Report, Rewrite
from jedic.targets import Target
from jedic.wording import layer_ranges


class Placement(NamedTuple):
    stages: list[Assignment]
    cut_layers: list[int]
    imported: Table  # what a Q/DQ model brought


def start_placement(graph: Graph, target: Target, options: Options, report: Report) -> Placement:
    """Tag the graph as the user asked, and make it a float graph if TensorRT is to take it."""
    split = options.split
    mapping = choose_mapping(options, split, target, int8=False)
    if not mapping.cuts and len(mapping.stages) > 1:
        mapping = replace(mapping, cuts=equal_cuts(graph, len(mapping.stages)))
    report.split, report.cuts = str(mapping), tag_stages(graph, mapping.cuts)

    stages = mapping.stages
    imported = Table({})
    # ONNX Runtime runs a quantized model as it is.
    as_it_is = all(stage.on_cpu for stage in stages) and options.calibration is None
    if is_quantized(graph) and as_it_is:
        stages = tuple(replace(stage, precision="fp32") for stage in stages)
    elif is_quantized(graph):
        ranges, float_layers, refusal = dequantize(graph)
        kept_float = float_layers if options.calibration is None else ()
        imported = Table(ranges, kept_float, "the model's own Q/DQ scales")
        int8 = bool(ranges) or options.calibration is not None
        stages = choose_mapping(options, split, target, int8=int8).stages
        if refusal:
            again = "recalibrated" if int8 else "runs in float; --calibration quantizes it again"
            report.warnings.append(
                f"TensorRT refuses this model's quantization, as {refusal}. So it was dequantized, "
                f"and {again}. Its results differ from the quantized model's."
            )
    tag_layers(graph, options, stages, target)
    if target.tensorrt is not None and target.tensorrt < (8, 6):
        expand_layer_norms(graph)
    return Placement(list(stages), [c.layer for c in mapping.cuts if c.layer is not None], imported)


def place_on_dla(
    graph: Graph, stages: Sequence[Assignment], target: Target, options: Options, report: Report
) -> tuple[Graph, list[Assignment]]:
    """Rewrite and fall back, and report both."""
    assert target.dla is not None
    fit = fit_to_dla(graph, stages, choose_dla(target.dla, options), exact=options.exact)
    unasked = {reason: layers for reason, layers in fit.moves.items() if reason != PINNED}
    if options.strict and unasked:
        raise InputError(
            "--strict forbids moving layers from the DLA to the GPU, and these would have to:",
            *(f"{layer_ranges(layers)}: {reason}" for reason, layers in unasked.items()),
            "Cut before them, pin them with --pin LAYERS=gpu, or leave out --strict.",
        )
    report.moves += [Move(layers=x, to="gpu", reason=reason) for reason, x in fit.moves.items()]
    report.rewrites += [
        Rewrite(name=rewrite.name, layers=layers, max_error=rewrite.max_error)
        for rewrite, layers in fit.rewrites.items()
    ]
    precisions = {stage.precision for stage in fit.assignments if stage.on_dla}
    if "fp16" in precisions and target.dla.slow_fp16:
        report.warnings.append(
            "FP16 is slow on Orin's DLA: a published ResNet-50 run took 17.7 ms there, against "
            "1.3 ms in INT8 and 1.0 ms on the GPU. Use: --precision int8 --calibration IMAGES"
        )
    if "int8" in precisions and target.explicit_dla_int8:
        report.warnings.append(
            "this TensorRT takes INT8 on the DLA only as Q/DQ nodes, whose rules are unconfirmed. "
            "Run jedic verify on the board."
        )
    return fit.graph, fit.assignments
