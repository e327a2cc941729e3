"""What `inspect` found in a model, as text and as JSON."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from itertools import accumulate, chain, repeat
from typing import Any, Iterable, Sequence

import msgspec

from jedic.ir.nodes import shape_text
from jedic.report.bundle_summary import (
    SEEDED,
    stages_json,
    stages_text,
    verdict_text,
    warnings_text,
)
from jedic.report.inspection import Inspection, LayerFacts
from jedic.report.tables import Hint, Table, Text, first_few
from jedic.targets import find_target
from jedic.wording import about, amount, counted, layer_ranges, size

_REASONS = 6  # lines on why layers cannot go to the DLA


def model_json(inspection: Inspection) -> dict[str, Any]:
    placed: Iterable[dict[str, Any]] = chain(
        msgspec.to_builtins(inspection.report.layers), repeat({})
    )
    return {
        "model": inspection.model,
        "target": inspection.target,
        "precision": inspection.precision,
        "seeded_weights": inspection.seeded_weights,
        "macs": sum(layer.macs for layer in inspection.layers),
        "parameters": sum(layer.parameters for layer in inspection.layers),
        "cheapest_cuts": inspection.cheapest_cuts,
        **(stages_json(inspection.stages, inspection.report) if inspection.stages else {}),
        "layers": [{**asdict(layer), **more} for layer, more in zip(inspection.layers, placed)],
        "recipe": inspection.recipe,
    }


def model_text(inspection: Inspection, *, every: bool = False) -> Text:
    """Lead with the stages' verdict, or else with the DLA's. With `every`, list the layers too."""
    layers, stages, report = inspection.layers, inspection.stages, inspection.report
    total = sum(layer.macs for layer in layers)
    sizes = (
        f"{counted(len(layers), 'layer')}, {amount(total)} multiply-adds, "
        f"{amount(sum(layer.parameters for layer in layers))} parameters"
    )
    has_dla = "dla0" in find_target(inspection.target).devices
    if stages:
        yield from verdict_text(inspection.model, inspection.target, stages, report)
        yield from stages_text(stages, inspection.boundaries, report, every=every)
        yield from warnings_text(report)
        yield f"It has {sizes}."
    else:
        work = [layer.macs if total else 1 for layer in layers]
        on_dla = sum(x for x, layer in zip(work, layers) if layer.dla != "unsupported")
        verdict = f"{inspection.target}'s DLA can take {on_dla / (sum(work) or 1):.0%} of the work"
        yield f"{inspection.model}: {verdict if has_dla else f'{inspection.target} has no DLA'}."
        if (fps := report.estimated_gpu_only_fps) is not None:
            speed = f"{about(fps)} images/s on the GPU alone, in {inspection.precision}"
            yield f"Estimated, not measured: {speed}. --split auto looks for better."
        yield f"It has {sizes}."
    if inspection.seeded_weights:
        yield SEEDED
    if every or not stages:
        yield from _dla_text(inspection, every=every) if has_dla else ()
        yield from _cuts_text(inspection)
    yield (
        _layers_table(layers) if every else Hint("--all lists the layers; --html FILE draws them.")
    )


def _dla_text(inspection: Inspection, *, every: bool) -> Text:
    layers, shares = inspection.layers, []
    total = sum(layer.macs for layer in layers) or 1
    for verdict in ("native", "rewritten", "unsupported"):
        work = [layer.macs for layer in layers if layer.dla == verdict]
        shares.append(f"{len(work)} {verdict} ({sum(work) / total:.0%})")
    yield f"Predicted for the DLA, with each share of the work: {', '.join(shares)}."
    refused = defaultdict(list)
    for layer in (layer for layer in layers if layer.dla == "unsupported"):
        refused[layer.reason].append(layer)
    by_work = sorted(refused.items(), key=lambda item: -sum(layer.macs for layer in item[1]))
    lines = [f"  {layer_ranges([x.index for x in own], 3)}: {reason}" for reason, own in by_work]
    yield from first_few(lines, _REASONS, every=every)


def _cuts_text(inspection: Inspection) -> Text:
    if not inspection.cheapest_cuts:
        return
    layers = inspection.layers
    done = list(accumulate(layer.macs for layer in layers))
    yield Table(
        ["cheapest cuts", ">work before", ">tensors", f">bytes in {inspection.precision}"],
        [
            [
                f"layer{i}",
                f"{done[i] / done[-1]:.0%}",
                layers[i].cut_tensors,
                size(layers[i].cut_bytes or 0),
            ]
            for i in inspection.cheapest_cuts
        ],
    )


def _layers_table(layers: Sequence[LayerFacts]) -> Table:
    return Table(
        [">layer", "type", "output", "shape", ">MACs", ">params", "DLA", "reason"],
        [
            [
                layer.index,
                layer.type,
                layer.output,
                shape_text(layer.output_shape),
                amount(layer.macs) if layer.macs else "",
                amount(layer.parameters) if layer.parameters else "",
                layer.dla,
                layer.reason or "",
            ]
            for layer in layers
        ],
    )
