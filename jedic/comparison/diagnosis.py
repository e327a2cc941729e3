"""Say at which layer two sides diverge, why, and which flags would fix it."""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter
from dataclasses import dataclass, field
from itertools import chain
from typing import Iterator, Mapping, Sequence

import msgspec
import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.comparison.layer_noise import IN_FLOAT, Pair, leading_to, own_errors
from jedic.comparison.measuring import Measurements
from jedic.comparison.sides import Side
from jedic.errors import listed
from jedic.ir.nodes import layer_of
from jedic.ir.observing import Observer
from jedic.passes.int8.range_table import changed_weights
from jedic.passes.int8.scheme import RANGES, is_weighted
from jedic.passes.int8.sensitivity import MOST_TRIALS, Sensitivity, Trials, measure_sensitivity
from jedic.progress import Progress
from jedic.runtime.selftest import TOLERANCES
from jedic.search.losses import by_layer
from jedic.wording import layer_ranges, number_ranges

_FAR_OFF = 6  # dB, by which a plan must fall below its simulation to be blamed
_MOST_NAMED = 5  # roundings
_ENOUGH_NOISE = 0.75  # of its power. Without that, the error is half as large.
_TIES = 1e-3  # of an agreement, which float rounding may cost
_CLIPPED = 0.02  # of a tensor's values
# A layer's own SNR, in dB, stays above these unless it computes something else. docs/inspecting.md
# has the lowest that trained models were seen to give.
_IN_HALF, _APPROXIMATED, ON_INT8_WEIGHTS = 40, 25, 12

_SAME_WEIGHTS = 1e-5  # as far as float32 can move their mark
# Only the DLA's rewrites, which a bundle lists, add or take away one of these.
_CURVES = (
    "Abs", "Clip", "Elu", "Erf", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Selu",
    "Sigmoid", "Softplus", "Tanh",
)  # fmt: skip


@dataclass
class Divergence:
    layer: int | None  # None if they do not diverge, or not at a layer
    cause: str
    flags: str | None = None  # of `compile`
    layers: list[int] = field(default_factory=list)  # all that are to blame
    sensitivity: Mapping[int, float] = field(default_factory=dict)


def diagnose(found: Measurements, libraries: Sequence[str], progress: Progress) -> Divergence:
    """Look for the gravest cause first: a fault would make nonsense of the search for noise."""
    side, other = found.suspect, found.other
    if on_device := _on_a_device(found):
        return on_device
    suspects = [pair for pair in found.pairs if found.layers[pair.layer.index].snr_db < IN_FLOAT]
    if not suspects:
        return _past_the_layers(found)
    first = suspects[0].layer.index
    ours, theirs = side.app.task.preprocessing, other.app.task.preprocessing
    if ours != theirs and ours and theirs and suspects[0] is found.pairs[0]:
        cause = f"They pre-process images differently: {ours}, against {theirs}."
        return Divergence(first, cause, _app_options(ours, theirs))

    own, parts = {}, Parts(side, other, found.pairs)
    content = found.worst[0].frame.content
    for pair, snr_db in own_errors(side, other, found.pairs, suspects, content, libraries):
        own[pair.layer.index] = snr_db
        progress("Testing each layer by itself", len(own), len(suspects))
    far_off = [index for index, snr_db in own.items() if snr_db < parts.least_snr(index)]
    faulty = {index for index in far_off if parts.least_snr(index) > ON_INT8_WEIGHTS}
    if faulty := faulty | retrained_layers(side, other):
        return _by_fault(side, sorted(faulty), own, parts)
    if far_off and not (side.bundle and other.is_quantized):
        cause = (
            f"Even on the same input, its SNR is only {own[far_off[0]]:.0f} dB: it quantizes "
            "badly, or it computes something else."
        )
        flags = _fallback(side, far_off) if side.int8.ranges else None
        return Divergence(far_off[0], cause, flags, far_off)
    if side.int8.ranges and not (other.int8.ranges or other.is_quantized):
        return _by_rounding(found, libraries, progress) or _by_design(found, first, own, parts)
    return _by_design(found, first, own, parts)


def _app_options(ours: msgspec.Struct, theirs: msgspec.Struct) -> str | None:
    """Return the flags that give a task's part the settings of another."""
    own, wanted = msgspec.structs.asdict(ours), msgspec.structs.asdict(theirs)
    settings = (
        f"{key}={','.join(map(str, value)) if isinstance(value, tuple) else value}"
        for key, value in wanted.items()
        if own.get(key, value) != value
    )
    return " ".join(f"--app-option {shlex.quote(each)}" for each in settings) or None


def _past_the_layers(found: Measurements) -> Divergence:
    """Say what is left to differ when every layer that both sides have agrees."""
    ours, theirs = (side.app.task for side in (found.suspect, found.other))
    agree = "The layers that both have agree" if found.pairs else "They have no layer in common"
    if found.unpaired:
        return Divergence(
            None, f"{agree}, and only one side has an output like {listed(found.unpaired)}."
        )
    is_off = any(noise.snr_db < IN_FLOAT for noise in found.outputs.values())
    if found.edges:
        worst = min(real.snr_db for real, _ in found.edges.values())
        return Divergence(
            None,
            f"{agree}, and the plans only round: the worst stage has an SNR of {worst:.0f} dB.",
        )
    if is_off or not found.pairs:
        return Divergence(
            None, f"{agree}{', so they diverge in a layer that only one has' * is_off}."
        )
    if min(found.results.scores().values(), default=1) < 1 - _TIES:
        flags = _app_options(ours.decoder, theirs.decoder)
        if flags or ours.name != theirs.name or ours.model.evidence != theirs.model.evidence:
            return Divergence(
                None, f"{agree}, but they decode their outputs in different ways.", flags
            )
    return Divergence(
        None, "They do not diverge: each layer that both have agrees within float rounding."
    )


def _by_fault(side: Side, layers: list[int], own: Mapping[int, float], parts: Parts) -> Divergence:
    extras = {layer: parts.extra_layer(layer) for layer in layers if layer in own}
    # An added layer takes the blame for those that read it. One that is missing has no number.
    blamed = [x[1] if (x := extras.get(layer)) and x[0] is side else layer for layer in layers]
    first, *others = blamed = sorted(set(blamed))
    if extra := extras.get(layers[0]):
        cause = f"Only {extra[0].name} has a {extra[2]} there, as its layer {extra[1]}."
    else:
        how_far = f" (SNR {own[first]:.0f} dB)" if first in own else ""
        cause = f"On the same input it computes something else{how_far}, which no flag fixes."
        cause += " Check its weights and operators."
    return Divergence(
        first, cause + f" Check {layer_ranges(others, 4)} too." * bool(others), None, blamed
    )


def _fallback(side: Side, layers: Sequence[int]) -> str:
    """The flag takes the place of a recipe's list, so it repeats that."""
    return "--fp16-fallback " + ",".join(number_ranges({*layers, *side.int8.fp16_layers}))


def _by_design(
    found: Measurements, first: int, own: Mapping[int, float], parts: Parts
) -> Divergence:
    """Explain a difference that is neither a fault nor one bundle's INT8."""
    sides = found.suspect, found.other
    if all(side.int8.ranges for side in sides):
        one, other = (side.int8_layers for side in sides)
        layers = sorted(one ^ other)
        only = f" Only one has {layer_ranges(layers, 4)} in INT8." * bool(layers)
        cause = (
            f"Each has its own INT8 noise.{only} To see what each loses, compare it with its model."
        )
        return Divergence(first, cause, None, layers)
    if any(side.is_quantized for side in sides):
        coarsest = sorted(sorted(own, key=own.__getitem__)[:_MOST_NAMED])
        where = layer_ranges(coarsest)
        cause = f"Only one side rounds as the quantized model does. They differ most in {where}."
        return Divergence(first, cause, None, coarsest)
    if layers := [x for x in own if x in parts.approximated and own[x] < IN_FLOAT]:
        cause = f"It is approximated for the DLA: {parts.approximated[layers[0]]}."
        return Divergence(layers[0], cause, "--exact", layers)
    if sum(side.app.task.embedding is not None for side in sides) == 1:
        return Divergence(
            first, "--embed rounds the resized image to bytes.", "--no-embed", [first]
        )
    return Divergence(
        first, "No layer computes anything else, but small roundings add up from there."
    )


def _by_rounding(
    found: Measurements, libraries: Sequence[str], progress: Progress
) -> Divergence | None:
    """Measure sensitivity as `compile` does, but on the frames that differ most."""
    side, contents = found.suspect, [each.frame.content for each in found.worst]
    inputs = [batch.inputs for batch in side.batches(contents)]

    def report(done: int, total: int) -> None:
        progress("Measuring sensitivity", done, total)

    trials = Trials(side.app, lambda count: inputs[: 3 * count], libraries, report, MOST_TRIALS)
    measured = measure_sensitivity(side.unrounded, side.int8_rules, {}, trials)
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
    if (clipped := max(_clipped_shares(side, layers, inputs[:2], libraries), default=0)) > _CLIPPED:
        cause += f" Up to {clipped:.1%} of the values there lie beyond the calibrated range."
        flags = f"--calibration with such images, or {flags}"
    return Divergence(layers[0], cause, flags, layers, sensitivity)


def _clipped_shares(
    side: Side,
    layers: Sequence[int],
    inputs: Sequence[Mapping[str, Array]],
    libraries: Sequence[str],
) -> Iterator[float]:
    """Look at what enters weights. Before an activation, a range may clip on purpose."""
    graph = side.unrounded
    ranges, readers = graph.metadata[RANGES], graph.find(where=is_weighted)
    watched = ranges.keys() & {x.inputs[0].name for x in readers if layer_of(x) in layers}
    for name, values in chain.from_iterable(map(Observer(graph, watched, libraries).run, inputs)):
        yield float(np.mean(np.abs(values) > 1.02 * ranges[name]))


def _on_a_device(found: Measurements) -> Divergence | None:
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
            return Divergence(
                stage.layers[0], cause, flags, [*range(stage.layers[0], stage.layers[1] + 1)]
            )
    return None


class Parts:
    """For each pair, the nodes on either side that lead to it from the pairs before it."""

    def __init__(self, side: Side, other: Side, pairs: Sequence[Pair]) -> None:
        self._sides = side, other
        paired = {pair.own for pair in pairs}, {pair.other for pair in pairs}
        self._nodes = {
            layer.index: [
                leading_to(each.tensors[name], ends)[0]
                for each, name, ends in zip(self._sides, names, paired)
            ]
            for layer, *names in pairs
        }
        self._types = [[layer.type for layer in each.unrounded.layers] for each in self._sides]
        rewrites = [x for each in self._sides for x in each.manifest.report.rewrites]
        self._rewritten = {layer for each in rewrites for layer in each.layers}
        self.approximated = {n: x.name for x in rewrites if x.max_error for n in x.layers}

    def least_snr(self, layer: int) -> int:
        """Return the SNR of its own that the way in which a layer was compiled can explain."""
        (side, other), parts = self._sides, self._nodes[layer]
        first, second = ({(node.op, str(node.outputs[0].dtype)) for node in x} for x in parts)
        changes = " ".join(word for kind in first ^ second for word in kind)  # one side's only
        if side.is_quantized != other.is_quantized or re.search("Quant|QLinear|Integer", changes):
            return ON_INT8_WEIGHTS
        # It may read a tensor from inside an earlier layer, whose nodes then count as its own.
        spanned = {layer, *(layer_of(node) for part in parts for node in part)}
        is_same_span = len({sum(map(is_weighted, part)) for part in parts}) == 1
        is_as_written = is_same_span and spanned.isdisjoint(self._rewritten)
        if is_as_written and _curves(parts[0]) != _curves(parts[1]):
            return IN_FLOAT
        # Reconstruction changes the weights of an INT8 stage's FP16 layers too.
        if any(
            each.int8_rules(n) and is_weighted(n) for each, x in zip(self._sides, parts) for n in x
        ):
            return ON_INT8_WEIGHTS
        reads_bytes = any(t.dtype == np.uint8 for x in parts for node in x for t in node.inputs)
        if not spanned.isdisjoint(self.approximated) or (reads_bytes and changes):
            return _APPROXIMATED
        return _IN_HALF if "float16" in changes else IN_FLOAT

    def extra_layer(self, layer: int) -> tuple[Side, int, str] | None:
        """Return a layer just before this one that only one side has: its side, number and type."""
        spans = [
            sorted({number for node in nodes if (number := layer_of(node)) is not None})
            for nodes in self._nodes[layer]
        ]
        if self._types[0] == self._types[1] or len(spans[0]) == len(spans[1]):
            return None
        longer = int(len(spans[1]) > len(spans[0]))
        kinds = [Counter(types[n] for n in span) for types, span in zip(self._types, spans)]
        extra, types = kinds[longer] - kinds[1 - longer], self._types[longer]
        number = next(n for n in spans[longer] if types[n] in extra)
        return self._sides[longer], number, types[number]


def _curves(nodes: Sequence[gs.Node]) -> set[tuple[str, float]]:
    return {(x.op, round(x.attrs.get("alpha", 0), 5)) for x in nodes if x.op in _CURVES}


def retrained_layers(side: Side, other: Side) -> set[int]:
    """INT8 changes all weights, which hides a change to some. Its bundle marks them beforehand."""
    if not side.int8.sizes:
        return set()
    names = changed_weights(side.source_weights(), other.source_weights(), _SAME_WEIGHTS)
    return {layer_of(side.tensors[x].inputs[0]) or 0 for x in names & side.tensors.keys()}
