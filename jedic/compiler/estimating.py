"""The steps of a compilation that use the cost model: `--split auto`, and the estimates."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import Collection, Sequence

from jedic import limits
from jedic.compiler.options import Options
from jedic.compiler.placing import start_placement
from jedic.compiler.planning import choose_dla
from jedic.compiler.stages import assignment_of
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.mapping import Assignment, whole_number
from jedic.passes import SIMPLIFY
from jedic.runtime.manifest import Candidate, Report, Stage
from jedic.search.chain import Chain
from jedic.search.costs import CostModel, Ring
from jedic.search.cuts import Found, Search
from jedic.search.estimate import Estimate, Workload
from jedic.search.layouts import layouts
from jedic.search.measurements import find_study
from jedic.search.work import float_layers
from jedic.targets import Target

SHOWN = 4  # candidates

_PER_STAGE = ("precision", "streams", "aux_streams", "dla_sram", "cuda_graphs")
_CLEAR_GAIN = 1.15
_HOST_FPS = 500  # JEDI's three networks above this rate gain least from the DLA

_log = logging.getLogger(__name__)


class Space:
    """The mappings of a graph that the options leave open. The graph is left as it was."""

    def __init__(self, graph: Graph, target: Target, options: Options) -> None:
        _refuse_lists(options)
        self.graph = graph.copy()
        whole = replace(options, split=target.devices[0])
        (alone,) = start_placement(self.graph, target, whole, Report()).stages
        for simplify in SIMPLIFY:
            simplify(self.graph)
        usable = "dla0" in target.devices and alone.precision != "fp32"
        dla = choose_dla(target.dla, options) if target.dla and usable else None
        self.chain = Chain(self.graph, alone.precision, dla, exact=options.exact)
        streams = None if options.streams is None else alone.streams
        self.layouts = list(layouts(target, self.chain, streams))
        self.ring = Ring(_buffers(options), _max_latency(options))


def resolve_auto(
    graph: Graph, target: Target, options: Options, report: Report, batch: int
) -> Options:
    """Return the options with the best split, and streams and buffers unless they are given."""
    space = Space(graph, target, options)
    model = _cost_model(space.graph, target, options, [space.chain.precision])
    search = Search(space.chain, model, space.ring)
    unlimited = Search(space.chain, model, Ring(space.ring.buffers))
    if not (ranking := search.ranked(space.layouts, SHOWN)):
        if unlimited.ranked(space.layouts, 1):
            raise _too_slow(space, model)
        # No order of devices fits the pins. Placement gives such layers stages of their own.
        return replace(options, split=target.devices[0])

    in_time = search.best(space.layouts[0])
    alone = in_time or unlimited.best(space.layouts[0])
    shown = ranking if alone is None or alone in ranking else [*ranking, alone]
    if options.streams is None:
        shown = [_trimmed(found) for found in shown]
    report.candidates = [_candidate(found, batch) for found in shown]
    best = shown[0]
    if in_time is not None and space.chain.dla is not None:
        _advise(best, _fps(best.pace.interval, batch), _fps(in_time.pace.interval, batch))
    streams = [stage.streams for stage in best.mapping.stages]
    return replace(
        options, split=str(best.mapping), streams=streams, buffers=int(best.pace.buffers)
    )


def add_estimates(
    source: Graph,
    graphs: Sequence[Graph],
    stages: Sequence[Stage],
    target: Target,
    options: Options,
    report: Report,
    batch: int,
) -> None:
    """Estimate the final stages. `source` is the simplified graph, without the DLA's rewrites."""
    assignments = [assignment_of(stage) for stage in stages]
    precisions = {stage.precision for stage in stages}
    model = _cost_model(source, target, options, precisions)
    in_fp16 = float_layers(source) if "int8" in precisions else set()
    ring = Ring(_buffers(options))
    estimate = Workload(graphs, assignments, in_fp16).estimate(model, ring)
    for stage, ms in zip(stages, estimate.stage_ms):
        stage.estimated_ms = ms
    report.estimated_fps = _fps(estimate.pace.interval, batch)
    report.estimated_latency_ms = estimate.pace.latency
    report.bottleneck = _bottleneck(estimate, assignments)
    if any(stage.on_dla for stage in assignments):
        precision = max(stages, key=lambda stage: stage.macs).precision
        alone = Workload([source], [Assignment(("gpu",), precision)], in_fp16)
        report.estimated_gpu_only_fps = _fps(alone.estimate(model, Ring()).pace.interval, batch)
    if estimate.pace.latency > _max_latency(options):
        report.warnings.append(
            f"the estimated latency, {estimate.pace.latency:.3g} ms, is above --max-latency. "
            "Use fewer --buffers, or --split auto."
        )


def _cost_model(
    simplified: Graph, target: Target, options: Options, precisions: Collection[str]
) -> CostModel:
    model = CostModel(target)
    if options.profile is None:
        return model
    study = find_study(Path(options.profile), simplified, target, precisions)
    return model.corrected(study.corrections, study.precision)


def _refuse_lists(options: Options) -> None:
    for name in _PER_STAGE:
        value = getattr(options, name)
        if len(value if isinstance(value, (list, tuple)) else str(value).split(":")) > 1:
            raise InputError(
                f"--{name.replace('_', '-')} gives a value for each stage, but the stages are "
                "still to be chosen.",
                "Give one value for all, or name the stages with --split.",
            )


def _buffers(options: Options) -> int | None:
    given = options.buffers
    return None if given is None else whole_number("--buffers", given, 1, limits.BUFFERS)


def _max_latency(options: Options) -> float:
    if options.max_latency is not None and not options.max_latency > 0:
        raise InputError(
            f"--max-latency cannot be {options.max_latency}.", "Give milliseconds, like 33."
        )
    return options.max_latency or math.inf


def _too_slow(space: Space, model: CostModel) -> InputError:
    one_at_a_time = Search(space.chain, model, Ring(space.ring.buffers or 1))
    (least,) = one_at_a_time.ranked(space.layouts, 1)
    return InputError(
        f"no mapping is estimated to stay within {space.ring.max_latency:g} ms; the quickest, "
        f"{least.mapping}, takes {least.pace.latency:.3g} ms.",
        "Raise --max-latency, or use INT8, a smaller input or batch, or fewer --buffers.",
    )


def _trimmed(found: Found) -> Found:
    """With one batch in flight, a second stream has nothing to do."""
    if found.pace.buffers > 1:
        return found
    stages = tuple(replace(stage, streams=len(stage.devices)) for stage in found.mapping.stages)
    return found._replace(mapping=replace(found.mapping, stages=stages))


def _candidate(found: Found, batch: int) -> Candidate:
    return Candidate(
        split=str(found.mapping),
        streams=":".join(str(stage.streams) for stage in found.mapping.stages),
        fps=_fps(found.pace.interval, batch),
        latency_ms=found.pace.latency,
    )


def _advise(best: Found, fps: float, gpu_only_fps: float) -> None:
    measure = "On the board, jedic tune measures it."
    if not any(stage.on_dla for stage in best.mapping.stages):
        _log.info("the DLA is not worth it here: no split with it is estimated to gain clearly.")
    elif fps < _CLEAR_GAIN * gpu_only_fps:
        _log.info("the DLA's gain is within the error of the estimate. %s", measure)
    elif gpu_only_fps > _HOST_FPS:
        _log.info(
            "at this speed, pre- and post-processing may take longer than the GPU does. They are "
            "not estimated, and the DLA would then gain nothing. %s",
            measure,
        )


def _fps(interval: float, batch: int) -> float:
    return 1e3 * batch / interval


def _bottleneck(estimate: Estimate, stages: Sequence[Assignment]) -> str:
    if estimate.pace.interval > 1.01 * estimate.period:
        return f"the ring of {estimate.pace.buffers:.0f} buffer(s)"
    own = [str(index) for index, stage in enumerate(stages) if estimate.busiest in stage.devices]
    work = f"stage{'s' * (len(own) > 1)} {', '.join(own)}" if own else "reformatting"
    return f"{estimate.busiest} ({work})"
