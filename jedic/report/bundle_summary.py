"""A bundle as text and as JSON: its stages, and what the compiler did and measured."""

from __future__ import annotations

import shlex
from typing import Any, Mapping, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from jedic.apps.tasks.storing import task_of
from jedic.bundle.manifest import RECIPE, Manifest, Stage
from jedic.bundle.reader import Bundle
from jedic.bundle.report import Accuracy, Candidate, LayerReport, Report
from jedic.errors import listed
from jedic.mapping import Cut, Split, split_flags
from jedic.report.tables import Table, Text, first_few
from jedic.wording import about, counted, layer_ranges, size

SEEDED = "The weights are seeded, not trained: good for timing and checks, and for nothing else."
_SIMULATED = (
    "  This is simulated. On a board, jedic compare or jedic run --annotations measures it."
)
_OF_A_KIND = 3  # lines of rewrites, of moves, or of layers kept in a wider type


def bundle_json(bundle: Bundle) -> dict[str, Any]:
    manifest, task = bundle.manifest, task_of(bundle.manifest)
    return {
        "model": manifest.model,
        "target": manifest.target,
        "format": manifest.format,
        "batch": manifest.batch,
        "seeded_weights": manifest.seeded,
        "application": None if task.name == "tensors" else task.name,
        "preprocessing": msgspec.to_builtins(task.preprocessing) if task.is_settled else None,
        "inputs": msgspec.to_builtins(manifest.inputs),
        "outputs": msgspec.to_builtins(manifest.outputs),
        "boundaries": manifest.boundaries,
        "calibration_cache": manifest.calibration_cache,
        "provenance": msgspec.to_builtins(manifest.provenance),
        **stages_json(manifest.stages, manifest.report),
    }


def stages_json(stages: Sequence[Stage], report: Report) -> dict[str, Any]:
    return {
        **msgspec.to_builtins(report),
        "dla_loadables": sum(stage.loadables for stage in stages),
        "stages": [
            {
                **msgspec.to_builtins(stage),
                "inputs": [tensor.name for tensor in stage.inputs],
                "outputs": [tensor.name for tensor in stage.outputs],
                "plan": next((plan.file for plan in stage.plans.values()), None),
            }
            for stage in stages
        ],
    }


def bundle_text(bundle: Bundle, *, every: bool = False) -> Text:
    """Lead with the speed and the accuracy. With `every`, leave out no row."""
    manifest = bundle.manifest
    yield from verdict_text(str(bundle.path), manifest.target, manifest.stages, manifest.report)
    if manifest.seeded:
        yield SEEDED
    yield from stages_text(manifest.stages, manifest.boundaries, manifest.report, every=every)
    yield f"{manifest.model}, batch {manifest.batch}, application {manifest.application_name}"
    if (task := task_of(manifest)).preprocessing is not None:
        yield task.describe()
    yield from _checks_text(manifest)
    if manifest.provenance is not None and RECIPE in bundle.files:
        edited = ", which has been edited since" * bundle.has_edited_recipe
        place = f"{RECIPE} in {bundle.path}" if bundle.is_packed else bundle.path / RECIPE
        yield f"Recipe: {place}{edited}"
    yield from _plans_text(bundle, every=every)
    if every and manifest.report.layers:
        yield _layers_table(manifest.report.layers)


def verdict_text(name: str, target: str, stages: Sequence[Stage], report: Report) -> Text:
    split = split_of(stages, report)
    named = [stage.assignment for stage in stages] * (_stage_count(split) == len(stages))
    yield f"{name} for target {target}: {split_flags(split, named)}"
    if report.estimated_fps is not None:
        line = f"Estimated, not measured: {about(report.estimated_fps)} images/s"
        if report.estimated_fps_range is not None:
            line += " (likely {} to {})".format(*map(about, report.estimated_fps_range))
        yield line + (f", bound by {report.bottleneck}." if report.bottleneck else ".")
    others = []
    if (alone := report.estimated_gpu_only_fps) is not None:
        others.append(f"On the GPU alone: {about(alone)} images/s.")
    if (whole := report.estimated_end_to_end_fps) is not None:
        embedded = report.estimated_embedded_fps or 0
        more = f", or {about(embedded)} with --embed" * (embedded > whole)
        more *= about(embedded) != about(whole)
        others.append(f"With pre- and post-processing: {about(whole)} images/s{more}.")
    yield from [" ".join(others)] * bool(others)
    yield from report.advice
    if (accuracy := report.accuracy) is not None:
        yield from map(_accuracy, filter(None, (accuracy, accuracy.steadier)))
        if accuracy.worst_layers:
            yield f"  Most sensitive layers, worst first: {listed(accuracy.worst_layers)}."
        yield _SIMULATED


def split_of(stages: Sequence[Stage], report: Report) -> str:
    """Name the stages as they came out. Where they share a layer, only the given split can."""
    if any(first.layers[1] >= second.layers[0] for first, second in zip(stages, stages[1:])):
        return report.split
    cuts = (Cut(layer=stage.layers[1]) for stage in stages[:-1])
    return str(Split((stage.devices for stage in stages), cuts))


def _stage_count(split: str) -> int:
    return split.partition("@")[0].count(":") + 1


def stages_text(
    stages: Sequence[Stage], boundaries: Mapping[str, str], report: Report, *, every: bool
) -> Text:
    total = sum(stage.macs for stage in stages) or 1
    estimated = any(stage.estimated_ms is not None for stage in stages)
    rows = []
    for index, stage in enumerate(stages):
        rows.append(
            [
                index,
                "+".join(stage.devices),
                stage.precision,
                len(stage.stream_devices()),
                "{}-{}".format(*stage.layers),
                f"{stage.macs / total:.1%}",
                *([about(stage.estimated_ms or 0)] if estimated else []),
                _in_words(crossing(stages, index, boundaries)),
            ]
        )
    columns = [">stage", "device", "precision", ">streams", "layers", ">work"]
    yield Table([*columns, *([">est. ms"] if estimated else []), "crossing the cut"], rows)
    split = split_of(stages, report)
    if (asked := _stage_count(split)) != len(stages):
        yield f"That split has {counted(asked, 'stage')}. The rest hold what runs elsewhere."
    yield from first_few([f"Cut {cut}" for cut in report.cuts], 2, every=every)
    yield from _candidates_text(report.candidates, split, stages)
    yield from _findings_text(stages, report, every=every)


def shown_candidates(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Return each mapping once, with all of its roles."""
    once: dict[tuple[str, str], Candidate] = {}
    for each in candidates:
        first = once.setdefault((each.split, each.precision), replace(each, role=""))
        first.role = ", ".join(filter(None, (first.role, each.role)))
    return [*once.values()]


def _candidates_text(candidates: Sequence[Candidate], split: str, stages: Sequence[Stage]) -> Text:
    """The chosen one comes first. Of the others, one that the GPU alone beats gets no row."""
    if not (every := shown_candidates(candidates)):
        return
    alone = max((each.fps for each in every if each.split == "gpu"), default=0)
    if split != (chosen := every[0]).split:
        chosen.split, chosen.precision = split, ":".join(stage.precision for stage in stages)
        chosen.streams = ":".join(str(stage.streams) for stage in stages)
    same = chosen.split, chosen.precision
    rows = [chosen, *(x for x in every[1:] if x.fps >= alone and (x.split, x.precision) != same)]
    if len(rows) > 1:
        yield _candidates(rows)
    for each in (x for x in every[1:] if x.fps < alone and "most accurate" in x.role):
        yield f"The most accurate is {each.split} in {each.precision}: {about(each.fps)} images/s."


def _candidates(candidates: Sequence[Candidate]) -> Table:
    if candidates[0].role:
        return Table(
            ["", "candidate", "precision", ">est. images/s", ">est. loss"],
            [[c.role, c.split, c.precision, about(c.fps), about(c.loss or 0)] for c in candidates],
        )
    varies = len({each for c in candidates for each in c.precision.split(":")}) > 1
    basis, figure = ("measured", "{:.1f}".format) if candidates[0].measured else ("est.", about)
    return Table(
        ["candidate", *["precision"] * varies, "streams", f">{basis} images/s", ">latency ms"],
        [
            [c.split, *[c.precision] * varies, c.streams, figure(c.fps), figure(c.latency_ms)]
            for c in candidates
        ],
    )


def _layers_table(layers: Sequence[LayerReport]) -> Table:
    has_noise = any(layer.sensitivity is not None for layer in layers)
    return Table(
        [">layer", "name", "device", "precision", ">est. ms", *[">sensitivity"] * has_noise],
        [
            [x.index, x.name, x.device, x.precision, about(x.estimated_ms)]
            + [about(x.sensitivity or 0)] * has_noise
            for x in layers
        ],
    )


def crossing(
    stages: Sequence[Stage], index: int, boundaries: Mapping[str, str]
) -> list[tuple[str, int]]:
    """Return the type and the bytes of each tensor that the stages up to `index` hand on."""
    written = {tensor.name for stage in stages[: index + 1] for tensor in stage.outputs}
    read = {t.name: t for stage in stages[index + 1 :] for t in stage.inputs if t.name in written}
    types = {name: boundaries.get(name, tensor.dtype) for name, tensor in read.items()}
    return [
        (
            types[name],
            tensor.nbytes // np.dtype(tensor.dtype).itemsize * np.dtype(types[name]).itemsize,
        )
        for name, tensor in read.items()
    ]


def _in_words(tensors: Sequence[tuple[str, int]]) -> str:
    if not tensors:
        return ""
    types, counts = zip(*tensors)
    return f"{counted(len(tensors), 'tensor')}, {size(sum(counts))} ({', '.join(sorted({*types}))})"


def _findings_text(stages: Sequence[Stage], report: Report, *, every: bool) -> Text:
    if loadables := sum(stage.loadables for stage in stages):
        yield f"DLA loadables, predicted: {loadables}"
    rewrites = []
    for rewrite in sorted(report.rewrites, key=lambda each: each.max_error is None):
        how = "Rewrote exactly" if rewrite.max_error is None else "Approximated"
        bound = "" if rewrite.max_error is None else f" (each within {rewrite.max_error:.1e})"
        rewrites.append(f"{how}: {rewrite.name}{bound}, {_layers(rewrite.layers, every)}")
    moves, lifts = (
        [f"{how} {x.to.upper()}: {_layers(x.layers, every)}: {x.reason}" for x in changes]
        for how, changes in (("Moved to the", report.moves), ("Kept in", report.lifts))
    )
    for lines in (rewrites, moves, lifts):
        yield from first_few(lines, _OF_A_KIND, every=every)
    if report.calibration is not None:
        share = sum(s.int8_macs for s in stages) / (sum(s.macs for s in stages) or 1)
        yield f"INT8: {share:.1%} of the multiply-adds, with ranges from {report.calibration}."


def warnings_text(report: Report) -> Text:
    yield from (f"Warning: {warning}" for warning in dict.fromkeys(report.warnings))


def _layers(layers: Sequence[int], every: bool) -> str:
    whole = layer_ranges(layers, most=len(layers))
    is_short = every or len(whole) < 40
    return whole if is_short else f"{len(layers)} layers from {layers[0]} to {layers[-1]}"


def _accuracy(accuracy: Accuracy) -> str:
    baseline = (
        "" if accuracy.float_score in (None, 1.0) else f" (float: {accuracy.float_score:.4f})"
    )
    samples = "held-out samples" if accuracy.held_out else "sample, which was also calibrated on"
    interval = (
        " (95% interval {:.4f} to {:.4f})".format(*accuracy.interval) if accuracy.interval else ""
    )
    budget = "" if accuracy.budget is None else f", within a budget of {accuracy.budget:.3g}"
    return (
        f"INT8 accuracy on {accuracy.samples} {samples}: {accuracy.measure} "
        f"{accuracy.int8_score:.4f}{baseline}, loss {accuracy.loss:.4f}{interval}{budget}."
    )


def _checks_text(manifest: Manifest) -> Text:
    report = manifest.report
    if manifest.self_test is None:
        yield "Not verified against the source model, and there is no self-test."
    elif report.error is not None:
        approximate = any(rewrite.max_error is not None for rewrite in report.rewrites)
        how = "relative L2, end to end" + ", approximations included" * approximate
        yield (
            f"Verified in float on ONNX Runtime: error {report.error:.2e} against "
            f"{report.compared_with} ({how})."
        )


def history_text(bundle: Bundle) -> Text:
    """Say what `compile` had no need to: what it was given, and the warnings that it logged."""
    yield from warnings_text(bundle.manifest.report)
    if (made := bundle.manifest.provenance) is None:
        return
    data = f", calibration data {made.calibration_sha256[:12]}" if made.calibration_sha256 else ""
    versions = ", ".join(f"{name} {version}" for name, version in made.versions.items())
    yield f"Made from model {made.model_sha256[:12]}{data} (SHA-256), with {versions}."
    if made.options:
        yield "Options: " + ", ".join(f"{name}={_brief(x)}" for name, x in made.options.items())


def _brief(value: Any) -> str:
    return f"[{listed(value)}]" if isinstance(value, list) else str(value)


def _plans_text(bundle: Bundle, *, every: bool) -> Text:
    stages = bundle.manifest.stages
    for index, stage in enumerate(stages):
        for kind, plan in stage.plans.items():
            reformats = f", with {counted(len(plan.reformats), 'reformat')}" * bool(plan.reformats)
            whose = f"Plan of stage {index} for the {kind.upper()}"
            yield f"{whose}: {plan.file} ({plan.backend}){reformats}"
            moved = [
                f"  TensorRT moved {layer_ranges(part.layers)} to the GPU: {part.reason}"
                for part in plan.fallbacks
            ]
            yield from first_few(moved, _OF_A_KIND, every=every)
            if every:
                yield from (f"  {name}: {layout}" for name, layout in plan.layouts.items())
                yield from (f"  reformat on the GPU: {reformat}" for reformat in plan.reformats)
    if any(not stage.plans and set(stage.devices) != {"cpu"} for stage in stages):
        path = shlex.quote(str(bundle.path))
        yield f"Plans are not built yet. On the target, run: jedic build {path}"
