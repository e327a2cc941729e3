"""The passes that place a network on its devices, and make it fit them."""

from __future__ import annotations

from typing import Dict, Sequence

from jedic import passes
from jedic.apps.tasks.storing import with_task
from jedic.bundle.report import Move
from jedic.compiler.compilation import Compilation, Extent, built_in
from jedic.compiler.verification import allow_approximations
from jedic.errors import InputError
from jedic.ir.digests import content_digest
from jedic.ir.nodes import DEVICE, PRECISION, STAGE, layer_of
from jedic.ir.to_onnx import opset_for
from jedic.ir.work import macs
from jedic.mapping import Assignment, Mapping
from jedic.passes.dla.fallback import PINNED
from jedic.passes.dla.fitting import fit_stages, heads_for_the_gpu
from jedic.passes.fp16.casts import widen_to_float32
from jedic.passes.fp16.overflows import keep_in_fp32, largest_values, with_pixel_values
from jedic.passes.int8.samples import identities
from jedic.passes.legalization import expand_layer_norms
from jedic.passes.partition import placement
from jedic.passes.partition.cuts import equal_cuts, tag_stages
from jedic.passes.partition.pins import pin_layers
from jedic.wording import layer_ranges

_OVERFLOW_FRAMES, _OVERFLOW_MACS = 8, 1e11  # the most that the search for overflows runs


@built_in(Extent.NETWORK)
def place(c: Compilation) -> None:
    """Resolve the cuts, and tag each node with its stage."""
    c.precedes(c.stages, "split")
    cuts = c.mapping.cuts or equal_cuts(c.graph, len(c.mapping.stages))
    c.mapping = Mapping(c.mapping.stages, cuts)
    with c.options.locating("split"):
        c.report.split, c.report.cuts = str(c.mapping), tag_stages(c.graph, cuts)
    c.assignments = list(c.mapping.stages)


@built_in(Extent.NETWORK)
def pin(c: Compilation) -> None:
    """Tag the layers that --pin and --layer-precision name."""
    stages = c.placed()
    with c.options.locating("pin"):
        pin_layers(c.graph, c.recipe.pin, None, stages, c.target)
    with c.options.locating("layer_precision"):
        pin_layers(c.graph, None, c.recipe.layer_precision, stages, c.target)


@built_in(Extent.NETWORK)
def simplify(c: Compilation) -> None:
    c.precedes(c.stages, "split")
    if c.target.tensorrt is not None and c.target.tensorrt < (8, 6):
        expand_layer_norms(c.graph)
    passes.simplify(c.graph)
    if c.uses_int8:
        widen_to_float32(c.graph)  # opset 17 quantizes nothing else


@built_in(Extent.NETWORK)
def honour_pins(c: Compilation) -> None:
    """Give stages of their own to layers that are pinned elsewhere, or that only the CPU reads."""
    stages = c.placed()
    _pin_unreadable_nodes(c, stages)
    c.assignments = placement.honour_pins(c.graph, stages)


def _pin_unreadable_nodes(c: Compilation, stages: Sequence[Assignment]) -> None:
    """A stage has its newest node's opset. A parser that predates it would misread the others."""
    layers: dict[str, set[int]] = {}
    for node in c.graph.find(where=lambda node: STAGE in node.attrs):
        opset, stage = opset_for([node], c.graph.opsets), stages[node.attrs[STAGE]]
        if opset > c.target.newest_opset and node.attrs.get(DEVICE, stage.devices[0]) != "cpu":
            node.attrs[DEVICE] = "cpu"
            reason = f"this {node.op} needs opset {opset}, which TensorRT on {c.target} predates"
            layers.setdefault(reason, set()).add(layer_of(node) or 0)
    for reason, moved in layers.items():
        if c.recipe.strict:
            raise InputError(
                f"--strict forbids moving {layer_ranges(moved)} to the CPU, but {reason}.",
                "Pin that with --pin LAYERS=cpu, or leave out --strict.",
            )
        c.report.moves.append(Move(layers=sorted(moved), to="cpu", reason=reason))


@built_in(Extent.NETWORK)
def guard_fp16(c: Compilation) -> None:
    """Keep in FP32 what FP16 cannot hold, judged by real frames where there are any."""
    narrow = [stage.precision != "fp32" and not stage.on_cpu for stage in c.placed()]
    nodes = c.graph.find(where=lambda node: STAGE in node.attrs and PRECISION not in node.attrs)
    if not (nodes := [node for node in nodes if narrow[node.attrs[STAGE]]]):
        return
    real = (c.calibration.samples or c.calibration.validation) if c.calibration else []
    affordable = int(_OVERFLOW_MACS // (sum(map(macs, c.graph.nodes)) or 1))
    real, task = real[: max(min(affordable, _OVERFLOW_FRAMES), 1)], c.outline.task

    def analyse() -> dict[str, float]:
        frames = (
            [x for x, _ in c.calibration.reader.batches(real)]
            if c.calibration and real
            else [c.sample]
        )
        # Nothing may say whether the model takes images up to 1 or to 255.
        if not real and not (task.preprocessing and task.is_settled):
            frames += with_pixel_values(frames[0])
        return largest_values(c.graph, frames, c.bench.libraries)

    largest = {}
    if real or c.options.verify:
        key = "largest values", content_digest(c.graph), identities(real), with_task({}, task)
        largest = c.bench.cache.remember(key, Dict[str, float], analyse, keep=task.is_built_in)
    c.report.lifts += keep_in_fp32(c.graph, nodes, largest)


@built_in(Extent.DEVICES)
def fit_to_dla(c: Compilation) -> None:
    """Rewrite the DLA's stages, and move to the GPU what it still refuses."""
    stages, dla = c.placed(), c.recipe.dla(c.target)
    c.keep_baseline()
    if dla is None or not any(stage.on_dla for stage in stages):
        return
    c.precedes(c.reviewed, "review")
    heads = {} if c.recipe.strict else heads_for_the_gpu(c.graph, stages, dla)
    fit = fit_stages(c.graph, stages, dla, exact=c.recipe.exact, on_gpu=heads)
    if c.recipe.strict and (unasked := [move for move in fit.moves if move.reason != PINNED]):
        raise InputError(
            "--strict forbids moving layers from the DLA to the GPU, and these would have to:",
            *(f"{layer_ranges(move.layers)}: {move.reason}" for move in unasked),
            "Cut before them, pin them with --pin LAYERS=gpu, or leave out --strict.",
        )
    allow_approximations(c, fit.rewrites)
    c.graph, c.assignments = fit.graph, fit.assignments
    c.report.moves += fit.moves
    c.report.rewrites += fit.rewrites
    precisions = {stage.precision for stage in fit.assignments if stage.on_dla}
    if "fp16" in precisions and dla.slow_fp16:
        cure = (
            "--split auto" if c.options.any_precision else "--precision int8 --calibration IMAGES"
        )
        c.report.warnings.append(
            "FP16 is slow on Orin's DLA: a published ResNet-50 run took 17.7 ms there, against "
            f"1.3 ms in INT8 and 1.0 ms on the GPU. Use: {cure}"
        )
    if "int8" in precisions and c.target.explicit_dla_int8:
        c.report.warnings.append(
            "this TensorRT takes INT8 on the DLA only as Q/DQ nodes, whose rules are unconfirmed. "
            "Run jedic verify on the board."
        )
