"""A bundle as text and as JSON: its stages, and what the compiler did and measured."""

from __future__ import annotations

import shlex
from typing import Any, Mapping, Sequence

import msgspec
import numpy as np

from jedic.apps.tasks.storing import task_of
from jedic.bundle.manifest import RECIPE, Manifest, Stage, TensorSpec
from jedic.bundle.reader import Bundle
from jedic.bundle.report import Accuracy, Candidate, Report
from jedic.errors import listed
from jedic.report.text import Table, Text
from jedic.wording import counted, layer_ranges, size

SEEDED = "The weights are seeded, not trained: good for timing and checks, and for nothing else."
_SIMULATED = (
    "  This is simulated on ONNX Runtime. To measure it on the board: "
    "jedic run BUNDLE IMAGES --annotations LABELS"
)
_BASIS = {True: "measured", False: "estimated"}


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


def bundle_text(bundle: Bundle, *, with_warnings: bool) -> Text:
    manifest = bundle.manifest
    yield (
        f"{bundle.path}: {manifest.model} for target {manifest.target}, batch {manifest.batch}, "
        f"application {manifest.application_name}"
    )
    if (task := task_of(manifest)).preprocessing is not None:
        yield task.describe()
    if manifest.seeded:
        yield SEEDED
    yield from stages_text(manifest.stages, manifest.boundaries, manifest.report)
    yield from findings_text(manifest.stages, manifest.report, with_warnings=with_warnings)
    yield from _checks_text(manifest)
    yield from _provenance_text(bundle)
    yield from _plans_text(bundle)


def stages_text(stages: Sequence[Stage], boundaries: Mapping[str, str], report: Report) -> Text:
    if report.candidates:
        yield _candidates(report.candidates)
    for cut in report.cuts:
        yield f"Cut {cut}"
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
                *([f"{stage.estimated_ms or 0:.2f}"] if estimated else []),
                _crossing(stages, index, boundaries),
            ]
        )
    columns = [">stage", "device", "precision", ">streams", "layers", ">work"]
    yield Table([*columns, *([">est. ms"] if estimated else []), "crossing the cut"], rows)
    yield from _estimates_text(report)


def _candidates(candidates: Sequence[Candidate]) -> Table:
    if candidates[0].role:
        return Table(
            ["", "candidate", "precision", ">est. images/s", ">est. loss"],
            ([c.role, c.split, c.precision, f"{c.fps:.1f}", f"{c.loss:.4f}"] for c in candidates),
        )
    varies = len({each for c in candidates for each in c.precision.split(":")}) > 1
    return Table(
        ["candidate", *["precision"] * varies, "streams", ">images/s", ">latency ms", ""],
        (
            [
                c.split,
                *[c.precision] * varies,
                c.streams,
                f"{c.fps:.1f}",
                f"{c.latency_ms:.1f}",
                _BASIS[c.measured],
            ]
            for c in candidates
        ),
    )


def _estimates_text(report: Report) -> Text:
    if report.estimated_fps is not None:
        line = f"Estimated, not measured: {report.estimated_fps:.1f} images/s"
        if report.estimated_fps_range is not None:
            line += " (likely {:.0f} to {:.0f})".format(*report.estimated_fps_range)
        line += f", bound by {report.bottleneck}" if report.bottleneck else ""
        if report.estimated_gpu_only_fps is not None:
            line += f"; on the GPU alone, {report.estimated_gpu_only_fps:.1f} images/s"
        yield f"{line}."
    if (whole := report.estimated_end_to_end_fps) is not None:
        embedded = report.estimated_embedded_fps or 0
        more = f", or {embedded:.1f} with --embed" if embedded > whole else ""
        yield f"With pre- and post-processing, estimated: {whole:.1f} images/s{more}."
    yield from report.advice


def _crossing(stages: Sequence[Stage], index: int, boundaries: Mapping[str, str]) -> str:
    """Describe what the stages up to `index` hand to those after it."""
    written = {tensor.name for stage in stages[: index + 1] for tensor in stage.outputs}
    read = {t.name: t for stage in stages[index + 1 :] for t in stage.inputs if t.name in written}
    if not read:
        return ""
    types = {boundaries.get(name, tensor.dtype) for name, tensor in read.items()}
    count = sum(_bytes(tensor, boundaries.get(name, tensor.dtype)) for name, tensor in read.items())
    return f"{counted(len(read), 'tensor')}, {size(count)} ({', '.join(sorted(types))})"


def _bytes(tensor: TensorSpec, dtype: str) -> int:
    return tensor.nbytes // np.dtype(tensor.dtype).itemsize * np.dtype(dtype).itemsize


def findings_text(stages: Sequence[Stage], report: Report, *, with_warnings: bool) -> Text:
    if loadables := sum(stage.loadables for stage in stages):
        yield f"DLA loadables, predicted: {loadables}"
    for rewrite in report.rewrites:
        how = "Rewrote exactly" if rewrite.max_error is None else "Approximated"
        bound = "" if rewrite.max_error is None else f" (each within {rewrite.max_error:.1e})"
        yield f"{how}: {rewrite.name}{bound}, {_layers(rewrite.layers)}"
    for move in report.moves:
        yield f"Moved to the {move.to.upper()}: {layer_ranges(move.layers)}: {move.reason}"
    for lift in report.lifts:
        yield f"Kept in {lift.to.upper()}: {layer_ranges(lift.layers)}: {lift.reason}"
    if report.calibration is not None:
        share = sum(s.int8_macs for s in stages) / (sum(s.macs for s in stages) or 1)
        yield f"INT8: {share:.1%} of the multiply-adds, with ranges from {report.calibration}."
    if report.accuracy is not None:
        yield from map(_accuracy, filter(None, (report.accuracy, report.accuracy.steadier)))
        yield _SIMULATED
    for warning in report.warnings if with_warnings else ():
        yield f"Warning: {warning}"


def _layers(layers: Sequence[int]) -> str:
    brief = layer_ranges(layers, most=len(layers))
    return brief if len(brief) < 40 else f"{len(layers)} layers from {layers[0]} to {layers[-1]}"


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


def _provenance_text(bundle: Bundle) -> Text:
    if (made := bundle.manifest.provenance) is None:
        return
    data = f", calibration data {made.calibration_sha256[:12]}" if made.calibration_sha256 else ""
    versions = ", ".join(f"{name} {version}" for name, version in made.versions.items())
    yield f"Made from model {made.model_sha256[:12]}{data} (SHA-256), with {versions}."
    if made.options:
        yield "Options: " + ", ".join(f"{name}={_brief(x)}" for name, x in made.options.items())
    edited = ", which has been edited since" * bundle.has_edited_recipe
    yield from [f"Recipe: {bundle.path / RECIPE}{edited}"] * (RECIPE in bundle.files)


def _brief(value: Any) -> str:
    return f"[{listed(value)}]" if isinstance(value, list) else str(value)


def _plans_text(bundle: Bundle) -> Text:
    stages = bundle.manifest.stages
    for index, stage in enumerate(stages):
        for kind, plan in stage.plans.items():
            yield f"Plan of stage {index} for the {kind.upper()}: {plan.file} ({plan.backend})"
            for name, layout in plan.layouts.items():
                yield f"  {name}: {layout}"
            for part in plan.fallbacks:
                yield f"  TensorRT moved {layer_ranges(part.layers)} to the GPU: {part.reason}"
            for reformat in plan.reformats:
                yield f"  reformat on the GPU: {reformat}"
    if any(not stage.plans and set(stage.devices) != {"cpu"} for stage in stages):
        path = shlex.quote(str(bundle.path))
        yield f"Plans are not built yet. On the target, run: jedic build {path}"
