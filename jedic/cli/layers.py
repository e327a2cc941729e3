"""Print what `inspect` found in a model."""

from __future__ import annotations

from dataclasses import asdict
from itertools import accumulate
from typing import Any

from jedic.cli import output
from jedic.cli.summary import SEEDED, print_findings, print_stages, stages_json
from jedic.compiler.inspection import Inspection
from jedic.ir.nodes import shape_text
from jedic.wording import amount, size


def model_json(inspection: Inspection) -> dict[str, Any]:
    return {
        "model": inspection.model,
        "target": inspection.target,
        "precision": inspection.precision,
        "seeded_weights": inspection.seeded_weights,
        "macs": sum(layer.macs for layer in inspection.layers),
        "parameters": sum(layer.parameters for layer in inspection.layers),
        "layers": [asdict(layer) for layer in inspection.layers],
        "cheapest_cuts": inspection.cheapest_cuts,
        **(stages_json(inspection.stages, inspection.report) if inspection.stages else {}),
    }


def print_model(inspection: Inspection) -> None:
    layers = inspection.layers
    total = sum(layer.macs for layer in layers)
    output.table(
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
    output.say(
        f"\n{inspection.model}: {len(layers)} layers, {amount(total)} multiply-adds, "
        f"{amount(sum(layer.parameters for layer in layers))} parameters."
    )
    if inspection.seeded_weights:
        output.say(SEEDED)
    shares = []
    for verdict in ("native", "rewritten", "unsupported"):
        work = [layer.macs for layer in layers if layer.dla == verdict]
        shares.append(f"{len(work)} {verdict} ({sum(work) / (total or 1):.0%} of the work)")
    output.say(f"Predicted for the DLA of {inspection.target}: {', '.join(shares)}.")

    if inspection.cheapest_cuts:
        done = list(accumulate(layer.macs for layer in layers))
        output.say(f"\nCheapest places to cut, in {inspection.precision}:")
        output.table(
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
        output.say()
        print_stages(inspection.stages, inspection.boundaries, inspection.report)
        print_findings(inspection.stages, inspection.report, with_warnings=True)
