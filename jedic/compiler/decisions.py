"""Decide what the user left open, by rehearsing the passes on copies of the graph."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

from jedic.compiler.compilation import Compilation, Extent, built_in
from jedic.compiler.quantization import float_heads, measure_sensitivity, read_samples
from jedic.errors import InputError
from jedic.mapping import Assignment, Mapping, Precision, split_flags
from jedic.options import AUTO, Options, keywords_of
from jedic.passes.int8.accuracy import USUAL_BUDGET
from jedic.passes.int8.fp16_fallback import OverBudget
from jedic.passes.partition.stages import split_stages
from jedic.progress import Step
from jedic.search.branch_and_bound import Found
from jedic.search.costs import InFlight
from jedic.search.losses import FIRST_GUESS, LossModel, by_layer
from jedic.search.planner import CLEAR_GAIN, Planner
from jedic.search.space import SearchSpace, has_dla, has_int8, in_any_precision
from jedic.wording import about

_MOST_STAGES_VARIED = 5  # each one doubles the rehearsals

_log = logging.getLogger(__name__)


@built_in(Extent.NETWORK)
def search(c: Compilation) -> None:
    """Choose what `auto` leaves open, with the streams and buffers, and put that in the recipe."""
    options = c.options
    if options.split != AUTO and options.batch != AUTO and not options.any_precision:
        return
    c.precedes(c.assignments, "place")
    planner = planner_for(c)
    chosen = decide(c, planner)
    buffers = int(chosen.throughput.buffers)
    c.follow(replace(c.recipe, **keywords_of(chosen.mapping), buffers=buffers))
    if options.split == AUTO and planner.space.orders:
        c.report.candidates = planner.candidates(chosen, c.outline.manifest.batch)
    if options.any_precision:
        c.report.advice += [line[0].upper() + line[1:] for line in planner.reasons(chosen)]
        return
    for line in planner.reasons(chosen):
        _log.info("%s", line)
    alone = [row.fps for row in c.report.candidates if row.split == "gpu"]
    if has_dla(chosen.order) and alone and c.report.candidates[0].fps < CLEAR_GAIN * alone[0]:
        _log.info(
            "the DLA's gain is within the error of the estimate. On the board, jedic tune "
            "measures it."
        )


def planner_for(c: Compilation) -> Planner:
    """Lay out the mappings of a graph that is about to meet `search`, and what INT8 costs them."""
    options = c.options
    c.bench.progress.begin(Step.SEARCH)
    if options.calibration is not None or options.validation is not None:
        read_samples(c)  # here, so that the rehearsals share them
    network = c.rehearsal(c.recipe).run(Extent.NETWORK)
    alone = network.mapping.stages[0]
    if c.recipe.split is not None:
        alone = Assignment(c.target.devices[:1], precision=alone.precision)
    planner = _planner(network, alone, options)
    space = planner.space
    if options.any_precision and c.calibration is not None and c.calibration.checked_on:
        found = measure_sensitivity(network, ["gpu", "dla"][: 1 + (space.chain.dla is not None)])
        noise = {rules: by_layer(each, space.chain.layer_count) for rules, each in found.items()}
        usual = math.inf if c.outline.manifest.seeded else USUAL_BUDGET
        space.losses = LossModel(noise, FIRST_GUESS, max(usual, options.max_loss or 0))
    elif options.any_precision and c.draft is not None:
        raise InputError(
            "--precision auto measures what INT8 costs, and has no samples for that.",
            "Add --calibration IMAGES, or with a cache, --validation IMAGES.",
        )
    elif options.any_precision:
        c.report.advice.append("No images were seen, so INT8 is taken to lose nothing.")
        space.orders = [order for order in space.orders if len(order) == 1 or has_dla(order)]
    return planner


def _planner(c: Compilation, alone: Assignment, options: Options) -> Planner:
    baseline, recipe = c.baseline, c.recipe
    space = SearchSpace(
        baseline.network,
        c.target,
        alone,
        recipe.dla(c.target),
        InFlight(options.buffers, options.latency_limit),
        exact=recipe.exact,
        any_streams=options.streams is None,
        any_precision=options.any_precision,
    )
    # --top-k changes the time far less than the estimate errs, and a moved cut costs a calibration.
    ends = recipe if options.max_latency else replace(recipe, top_k=None)
    return Planner(space, baseline.costs, baseline.embedded_ms(c.outline, ends, alone.precision))


def decide(c: Compilation, planner: Planner) -> Found:
    """Rehearse the best mapping: to its devices, then through INT8. Stop once it stays the best."""

    def rehearse(mapping: Mapping, extent: Extent) -> None:
        if mapping not in latest:
            latest.clear()
            latest[mapping] = c.rehearsal(replace(c.recipe, **keywords_of(mapping)))
        done = latest[mapping].run(extent)
        stages = split_stages(done.graph.copy(), c.needs(done.assignments, "place"))
        moved = [layer for move in done.report.moves for layer in move.layers]
        planner.learn(mapping, stages, float_heads(done), moved)

    latest: dict[Mapping, Compilation] = {}
    if c.options.split == AUTO and planner.choose() is None:
        planner.refuse_too_slow()
    # The user's cuts may lie where the search's cannot, and pins may fit no order of devices.
    if c.options.split != AUTO or planner.choose() is None:
        planner.space.orders = []
        for mapping in _variants(c):
            rehearse(mapping, Extent.DEVICES)

    failure = None
    while (found := planner.choose()) is not None:
        mapping = found.mapping
        if mapping not in planner.tried:
            rehearse(mapping, Extent.DEVICES)
            continue
        if mapping in planner.checked or not has_int8(found.order):
            return found
        try:
            rehearse(mapping, Extent.INT8)
            is_met = True
        except OverBudget as error:
            failure, is_met = error, False
        quantizer, _ = latest[mapping].reviewed or (None, None)
        measured = quantizer.accuracy() if quantizer and quantizer.data.checked_on else None
        planner.learn_accuracy(mapping, measured, is_met=is_met)
    if failure is None or c.options.any_precision:
        planner.refuse_too_slow()
    assert failure is not None
    raise failure


def _variants(c: Compilation) -> list[Mapping]:
    mapping = c.rehearsal(c.recipe).run(Extent.NETWORK).mapping  # a Q/DQ model brings a precision
    if not c.options.any_precision:
        return [mapping]
    if len(mapping.stages) > _MOST_STAGES_VARIED:
        raise InputError(
            f"--precision auto tries at most {_MOST_STAGES_VARIED} given stages.",
            "Give each its precision, or use --split auto.",
        )
    return [Mapping(order, mapping.cuts) for order in in_any_precision(mapping.stages)]


def record_choice(c: Compilation, precision: Precision) -> None:
    """Give the chosen candidate the bundle's own figures. For a poor split, name a better."""
    report, fps = c.report, c.report.estimated_fps or 0
    if rows := report.candidates:
        first, last = rows[0], rows[-1]
        loss = report.accuracy.loss if report.accuracy and first.role else first.loss
        for row in (x for x in rows if (x.split, x.precision) == (first.split, first.precision)):
            row.fps, row.latency_ms, row.loss = fps, report.estimated_latency_ms or 0, loss
        if report.estimated_gpu_only_fps and last.role == "GPU alone":  # within the same budget
            report.estimated_gpu_only_fps = last.fps
    elif fps < (report.estimated_gpu_only_fps or 0):
        advice = "This split is estimated slower than the GPU alone."
        planner = _planner(c, Assignment(("gpu",), precision=precision), Options())
        if (found := planner.choose()) is not None:  # or pins hold it to the DLA
            better = found.throughput.fps(c.outline.manifest.batch)
            flags = split_flags(found.mapping, found.order)
            advice += f" Better, at {about(better)} images/s: {flags}"
        report.advice.append(advice)
