"""What the page's script is told of a model: its layers, their folds, and the cuts."""

from __future__ import annotations

import shlex
from collections import defaultdict
from typing import Any, Iterable, Iterator, List, Mapping, Sequence, Tuple

import numpy as np
import onnx_graphsurgeon as gs

from jedic.bundle.report import Report
from jedic.errors import listed
from jedic.ir import Layer
from jedic.ir.nodes import attributes, layer_of, producer, reads, shape_text
from jedic.report.bundle_summary import crossing, shown_candidates, split_of
from jedic.report.inspection import Inspection, LayerFacts
from jedic.report.page.blocks import find_folds
from jedic.targets import find_target

Findings = Mapping[int, Mapping[str, Any]]  # by layer: more keys of its entry
Note = Tuple[List[int], str]  # layers, and what is said of each

_SHOWN_VALUES = 8  # of a constant or an attribute
_COULD_RUN = {"native": "dla", "rewritten": "dla, rewritten", "unsupported": "gpu"}


def page_data(inspection: Inspection, findings: Findings) -> dict[str, Any]:
    facts, stages, report = inspection.layers, inspection.stages, inspection.report
    layers = inspection.graph.layers
    rewrites, reasons = _by_layer(_rewrites(report)), _by_layer(_reasons(inspection))
    placed = {layer.index: layer for layer in report.layers}
    entries: list[dict[str, Any]] = []
    for before, each in zip([None, *facts], facts):
        layer, known = layers[each.index], placed.get(each.index)
        entry = {
            **vars(each),
            "name": known.name if known else layer.name,
            "sources": _drawn_sources(each, before, layers),
            "shape": shape_text(each.output_shape),
            "device": each.devices or _COULD_RUN[each.dla],
            "precision": known.precision if known else inspection.precision,
            "estimated_ms": known.estimated_ms if known else None,
            "sensitivity": known.sensitivity if known else None,
            "inputs": [*_inputs(layer)],
            "nodes": [*map(_node, layer.nodes)],
            "rewrites": rewrites[each.index] or [str(each.reason)] * (each.dla == "rewritten"),
            "reasons": [*_place(each, inspection, reasons[each.index])],
        }
        entries.append({**entry, **findings.get(each.index, {})})
    split = split_of(stages, report) if stages else ""
    ends = [a.layers[1] for a, b in zip(stages, stages[1:]) if a.layers[1] < b.layers[0]]
    for index, stage in enumerate(stages):  # in the types in which they really cross
        if stage.layers[1] in ends and (
            last := [x for x in entries if x["index"] <= stage.layers[1]]
        ):
            sizes = crossing(stages, index, inspection.boundaries)
            last[-1].update(cut_tensors=len(sizes), cut_bytes=sum(count for _, count in sizes))
    kinds = [(_kind(layers[x.index]), x.devices, sum(x.index > end for end in ends)) for x in facts]
    return {
        "layers": entries,
        "folds": find_folds(kinds, [each.cut_tensors for each in facts]),
        "is_placed": bool(stages),
        "split": shlex.quote(split),
        "stage_ends": ends,
        "cheapest_cuts": [] if ends else inspection.cheapest_cuts,
        "two_stages": _two_stages(split, inspection.target),
        "candidates": [
            {"role": x.role, "split": x.split, "fps": x.fps, "loss": x.loss}
            for x in shown_candidates(report.candidates)
            if x.role
        ],
    }


def _drawn_sources(
    facts: LayerFacts, before: LayerFacts | None, layers: Sequence[Layer]
) -> list[int]:
    """A layer without nodes, such as darknet's route, is drawn on the path that it stands for."""
    if before is None or layers[before.index].nodes:
        return facts.sources
    return [before.index if source in before.sources else source for source in facts.sources]


def _two_stages(split: str, target: str) -> str:
    """Return the devices for a cut that the user picks: this split's, if it has just one cut."""
    if (devices := split.partition("@")[0]).count(":") == 1:
        return devices
    main, *others = find_target(target).devices
    return f"{'dla' if 'dla0' in others else main}:{main}"


def _kind(layer: Layer) -> tuple[object, ...]:
    """Blocks of other widths count as the same, so a layer's sizes are left out."""
    return layer.type, *((node.op, str(node.attrs.get("kernel_shape"))) for node in layer.nodes)


def _rewrites(report: Report) -> Iterator[Note]:
    for each in report.rewrites:
        closeness = "exact" if each.max_error is None else f"within {each.max_error:.1e}"
        yield each.layers, f"{each.name} ({closeness})"


def _reasons(inspection: Inspection) -> Iterator[Note]:
    report = inspection.report
    yield from ((x.layers, f"Moved to the {x.to.upper()}: {x.reason}") for x in report.moves)
    yield from ((x.layers, f"Kept in {x.to.upper()}: {x.reason}") for x in report.lifts)
    for plan in (plan for stage in inspection.stages for plan in stage.plans.values()):
        yield from ((x.layers, f"TensorRT moved it to the GPU: {x.reason}") for x in plan.fallbacks)
        yield from ((x.layers, f"Built in FP16: {x.reason}") for x in plan.lifts)


def _by_layer(notes: Iterable[Note]) -> dict[int, list[str]]:
    found = defaultdict(list)
    for layers, text in notes:
        for layer in layers:
            found[layer].append(text)
    return found


def _place(facts: LayerFacts, inspection: Inspection, reasons: Sequence[str]) -> Iterator[str]:
    for index, stage in enumerate(inspection.stages):
        (first, last), devices = stage.layers, "+".join(stage.devices)
        if first <= facts.index <= last and devices in str(facts.devices).split(", "):
            yield f"It is in stage {index}, which runs on {devices} in {stage.precision}."
    yield from reasons
    if facts.dla == "unsupported" and not any(str(facts.reason) in each for each in reasons):
        yield f"The DLA cannot take it: {facts.reason}"
    elif facts.dla == "rewritten":
        yield "The DLA takes it after a rewrite."
    elif facts.dla == "native":
        yield "The DLA takes it as it is."


def _inputs(layer: Layer) -> Iterator[str]:
    read = {tensor.name: tensor for node in layer.nodes for tensor in reads(node)}
    for tensor in read.values():
        if (source := producer(tensor)) is None or layer_of(source) not in (None, layer.index):
            yield f"{shape_text(tensor.shape)} {tensor.name}"


def _node(node: gs.Node) -> dict[str, Any]:
    constants = {
        f"input {index}": tensor
        for index, tensor in enumerate(node.inputs)
        if isinstance(tensor, gs.Constant)
    }
    values = {key: _brief(value) for key, value in {**attributes(node), **constants}.items()}
    return {"op": node.op, "name": node.name, "attributes": values}


def _brief(value: Any) -> str:
    if isinstance(value, gs.Graph):
        return f"a graph of {len(value.nodes)} nodes"
    if isinstance(value, gs.Constant):
        if value.values.size > _SHOWN_VALUES:
            return f"{value.values.dtype} {shape_text(value.shape)}"
        value = value.values.ravel().tolist()
    if isinstance(value, (list, tuple, np.ndarray)):
        return listed(map(_brief, value), _SHOWN_VALUES)
    return f"{value:.6g}" if isinstance(value, float) else str(value)
