"""What `inspect` found in a model, as text and as JSON."""

from __future__ import annotations

from dataclasses import asdict
from itertools import accumulate, chain, repeat
from typing import Any, Iterable

import msgspec

from jedic.ir.nodes import shape_text
from jedic.report.bundles import SEEDED, findings_text, stages_json, stages_text
from jedic.report.inspection import Inspection
from jedic.report.text import Table, Text
from jedic.wording import amount, size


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


def model_text(inspection: Inspection) -> Text:
    layers = inspection.layers
    total = sum(layer.macs for layer in layers)
    yield Table(
        [">layer", "type", "output", "shape", ">MACs", ">params", "DLA", "reason"],
        (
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
        ),
    )
    yield (
        f"\n{inspection.model}: {len(layers)} layers, {amount(total)} multiply-adds, "
        f"{amount(sum(layer.parameters for layer in layers))} parameters."
    )
    if inspection.seeded_weights:
        yield (SEEDED)
    shares = []
    for verdict in ("native", "rewritten", "unsupported"):
        work = [layer.macs for layer in layers if layer.dla == verdict]
        shares.append(f"{len(work)} {verdict} ({sum(work) / (total or 1):.0%} of the work)")
    yield (f"Predicted for the DLA of {inspection.target}: {', '.join(shares)}.")

    if inspection.cheapest_cuts:
        done = list(accumulate(layer.macs for layer in layers))
        yield (f"\nCheapest places to cut, in {inspection.precision}:")
        yield Table(
            ["cut", ">work before", ">tensors", ">bytes"],
            (
                [
                    f"layer{i}",
                    f"{done[i] / total:.0%}",
                    layers[i].cut_tensors,
                    size(layers[i].cut_bytes or 0),
                ]
                for i in inspection.cheapest_cuts
            ),
        )
    if inspection.stages:
        yield ""
        yield from stages_text(inspection.stages, inspection.boundaries, inspection.report)
        yield from findings_text(inspection.stages, inspection.report, with_warnings=True)
