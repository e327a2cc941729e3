"""Say at which layer two sides part, why, and which flags would mend it."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Iterator, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.comparison.layers import Pair, leading_to, own_errors
from jedic.comparison.measuring import Measurements
from jedic.comparison.sides import Side
from jedic.ir.nodes import STAGE, layer_of
from jedic.ir.observing import Observer
from jedic.passes.int8.cache import changed_weights
from jedic.passes.int8.scheme import RANGES, int8_rules, is_weighted
from jedic.passes.int8.sensitivity import MOST_TRIALS, Sensitivity, Trials, measure_sensitivity
from jedic.progress import Progress
from jedic.runtime.selftest import TOLERANCES
from jedic.search.losses import by_layer
from jedic.wording import layer_ranges, number_ranges

# A layer's own SNR, in dB, stays above these unless it computes something else. docs/inspecting.md
# has the lowest that trained models were seen to give.
IN_FLOAT, _IN_HALF, _APPROXIMATED, _ON_INT8_WEIGHTS = 80, 40, 25, 12

_SAME_WEIGHTS = 1e-5  # as far as float32 can move their mark
_FAR_OFF = 6  # dB, by which a plan must fall below its simulation to be blamed
_MOST_NAMED, _ENOUGH_NOISE = 5, 0.5  # roundings, and their share of the noise
_CLIPPED = 0.02  # of a tensor's values


@dataclass
class Parting:
    layer: int | None  # None if they do not part, or not at a layer
    cause: str
    flags: str | None = None  # of `compile`
    layers: list[int] = field(default_factory=list)  # all that are to blame
    sensitivity: Mapping[int, float] = field(default_factory=dict)


def diagnose(found: Measurements, libraries: Sequence[str], progress: Progress) -> Parting:
    """Look for the gravest cause first: a fault would make nonsense of the search for noise."""
    side, other = found.suspect, found.other
    if on_device := _on_a_device(found):
        return on_device
    if not found.pairs:
        return Parting(None, "They have no layer in common, so only their results are compared.")
    suspects = [pair for pair in found.pairs if found.layers[pair.layer.index].snr_db < IN_FLOAT]
    if not suspects:
        return Parting(None, _without_parting(found))
    settings = side.app.task.preprocessing, other.app.task.preprocessing
    if settings[0] != settings[1] and suspects[0] is found.pairs[0]:
        cause = "They prepare pictures in different ways: {}, against {}.".format(*settings)
        return Parting(suspects[0].layer.index, cause, "--preprocess")

    own, least = {}, _least_snr(side, other, found.pairs)
    content = found.worst[0].frame.content
    for pair, snr_db in own_errors(side, other, found.pairs, suspects, content, libraries):
        own[pair.layer.index] = snr_db
        progress("Testing each layer by itself", len(own), len(suspects))
    far_off = [index for index, snr_db in own.items() if snr_db < least[index]]
    faulty = {index for index in far_off if least[index] > _ON_INT8_WEIGHTS}
    if faulty := faulty | _retrained(side, other):
        return _by_fault(sorted(faulty), own)
    if far_off:
        cause = (
            f"Even on the same input, its SNR is only {own[far_off[0]]:.0f} dB: INT8 fits it "
            "badly, or it computes something else."
        )
        return Parting(
            far_off[0], cause, _fallback(side, far_off) if side.int8.ranges else None, far_off
        )
    if side.unrounded.metadata.get(RANGES) and (int8 := _by_rounding(found, libraries, progress)):
        return int8
    return _by_design(found, suspects[0].layer.index, own)


def _retrained(side: Side, other: Side) -> set[int]:
    """INT8 changes all weights, which hides a change to some. Its bundle marks them beforehand."""
    if not side.int8.sizes:
        return set()
    names = changed_weights(side.source_weights(), other.source_weights(), _SAME_WEIGHTS)
    return {layer_of(side.tensors[x].inputs[0]) or 0 for x in names & side.tensors.keys()}


def _by_fault(layers: list[int], own: Mapping[int, float]) -> Parting:
    first, *others = layers
    how_far = f" (SNR {own[first]:.0f} dB)" if first in own else ""
    cause = f"On the same input it computes something else{how_far}, which no flag mends."
    cause += " Check its weights and operators"
    cause += f", and those of {layer_ranges(others, 4)}." if others else "."
    return Parting(first, cause, None, layers)


def _fallback(side: Side, layers: Sequence[int]) -> str:
    """The flag takes the place of a recipe's list, so it repeats that."""
    return "--fp16-fallback " + ",".join(number_ranges({*layers, *side.int8.fp16_layers}))


def _without_parting(found: Measurements) -> str:
    if any(noise.snr_db < IN_FLOAT for noise in found.outputs.values()):
        return "The layers that they have in common agree, so they part in one that only one has."
    return "They do not part: each layer that both have agrees to within float rounding."


def _least_snr(side: Side, other: Side, pairs: Sequence[Pair]) -> dict[int, int]:
    """Return, by layer, the SNR of its own that the way in which it was compiled can explain."""
    sides, least = (side, other), {}
    approximated = {**_approximated(side), **_approximated(other)}
    paired = {pair.own for pair in pairs}, {pair.other for pair in pairs}
    for layer, *names in pairs:
        parts = [
            leading_to(x.tensors[name], ends)[0] for x, name, ends in zip(sides, names, paired)
        ]
        first, second = ({(node.op, str(node.outputs[0].dtype)) for node in x} for x in parts)
        changes = " ".join(word for kind in first ^ second for word in kind)  # as one side only has
        # Reconstruction changes the weights of an INT8 stage's FP16 layers too.
        is_reconstructed = side.is_quantized != other.is_quantized or any(
            each.bundle and is_weighted(node) and _rules(each, node)
            for each, nodes in zip(sides, parts)
            for node in nodes
        )
        reads_bytes = any(t.dtype == np.uint8 for x in parts for node in x for t in node.inputs)
        if is_reconstructed or re.search("Quant|QLinear|Integer", changes):
            least[layer.index] = _ON_INT8_WEIGHTS
        elif layer.index in approximated or (reads_bytes and changes):
            least[layer.index] = _APPROXIMATED
        else:
            least[layer.index] = _IN_HALF if "float16" in changes else IN_FLOAT
    return least


def _approximated(side: Side) -> dict[int, str]:
    rewrites = (each for each in side.manifest.report.rewrites if each.max_error is not None)
    return {layer: each.name for each in rewrites for layer in each.layers}


def _rules(side: Side, node: gs.Node) -> str | None:
    stage = side.manifest.stages[node.attrs[STAGE]]
    return None if layer_of(node) is None else int8_rules(stage.assignment)


def _by_design(found: Measurements, first: int, own: Mapping[int, float]) -> Parting:
    """Explain a difference that is neither a fault nor a bundle's INT8."""
    sides = found.suspect, found.other
    if any(side.is_quantized for side in sides):
        coarsest = sorted(sorted(own, key=own.__getitem__)[:_MOST_NAMED])
        cause = (
            f"A model's own quantizers round from there on, the most in {layer_ranges(coarsest)}."
        )
        return Parting(first, cause, None, coarsest)
    approximated = {**_approximated(sides[0]), **_approximated(sides[1])}
    if layers := [index for index in own if index in approximated and own[index] < IN_FLOAT]:
        cause = f"It is approximated for the DLA: {approximated[layers[0]]}."
        return Parting(layers[0], cause, "--exact", layers)
    if sum(side.app.task.embedding is not None for side in sides) == 1:
        return Parting(first, "--embed rounds the resized picture to bytes.", "--no-embed", [first])
    return Parting(first, "No layer computes anything else, but small roundings add up from there.")


def _by_rounding(
    found: Measurements, libraries: Sequence[str], progress: Progress
) -> Parting | None:
    """Measure sensitivity as `compile` does, but on the frames that differ most."""
    side, contents = found.suspect, [each.frame.content for each in found.worst]
    inputs = [batch.inputs for batch in side.batches(contents)]

    def report(done: int, total: int) -> None:
        progress("Measuring sensitivity", done, total)

    trials = Trials(side.app, lambda count: inputs[: max(count, 2)], libraries, report, MOST_TRIALS)
    measured = measure_sensitivity(side.unrounded, lambda node: _rules(side, node), {}, trials)
    if not (total := sum(each.noise for each in measured)):
        return None
    named: list[Sensitivity] = []
    for each in sorted(measured, key=lambda each: -each.noise)[:_MOST_NAMED]:
        if sum(x.noise for x in named) < _ENOUGH_NOISE * total:
            named.append(each)
    layers = sorted({layer for each in named for layer in each.layers})
    share = sum(each.noise for each in measured if each.layers.issubset(layers)) / total
    sensitivity = dict(enumerate(by_layer(measured, len(side.unrounded.layers)).tolist()))
    cause = f"INT8 in {layer_ranges(layers)} causes {share:.0%} of the noise in the results."
    flags = _fallback(side, layers)
    if (clipped := max(_clipped_shares(side, layers, inputs[0], libraries), default=0)) > _CLIPPED:
        cause += f" Up to {clipped:.1%} of the values there lie beyond the calibrated range."
        flags = f"--calibration with such pictures, or {flags}"
    return Parting(layers[0], cause, flags, layers, sensitivity)


def _clipped_shares(
    side: Side, layers: Sequence[int], inputs: Mapping[str, Array], libraries: Sequence[str]
) -> Iterator[float]:
    """Look at what enters weights. Before an activation, a range may clip on purpose."""
    graph = side.unrounded
    ranges, readers = graph.metadata[RANGES], graph.find(where=is_weighted)
    watched = ranges.keys() & {x.inputs[0].name for x in readers if layer_of(x) in layers}
    for name, values in Observer(graph, watched, libraries).run(inputs):
        yield float(np.mean(np.abs(values) > 1.02 * ranges[name]))


def _on_a_device(found: Measurements) -> Parting | None:
    """Blame the first stage whose plan is further off than its precision and simulation explain."""
    for (index, number, tensor), (real, simulated) in found.edges.items():
        stages = found.sides[index].manifest.stages
        allowed = max(TOLERANCES[stage.precision] for stage in stages[: number + 1])
        if real.snr_db < min(-20 * math.log10(allowed), simulated.snr_db - _FAR_OFF):
            stage = stages[number]
            span, devices = "{}-{}".format(*stage.layers), "+".join(stage.devices)
            wider = "fp16" if stage.precision == "int8" else "fp32"
            cause = (
                f"The plan of stage {number} on {devices} gives {tensor} an SNR of "
                f"{real.snr_db:.0f} dB, where its simulation gives {simulated.snr_db:.0f} dB."
            )
            flags = f"--pin {span}=gpu" if "dla" in devices else f"--layer-precision {span}={wider}"
            return Parting(
                stage.layers[0], cause, flags, [*range(stage.layers[0], stage.layers[1] + 1)]
            )
    return None
