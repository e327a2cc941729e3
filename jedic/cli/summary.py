"""Print a bundle: its stages, and what the compiler did and measured."""

from __future__ import annotations

import shlex
from typing import Any, Mapping, Sequence

import msgspec
import numpy as np

from jedic.cli import output
from jedic.runtime.bundle import Bundle
from jedic.runtime.manifest import Accuracy, Manifest, Report, Stage, TensorSpec
from jedic.wording import counted, layer_ranges, size

SEEDED = "The weights are seeded, not trained: good for timing and checks, and for nothing else."
_BASIS = {True: "measured", False: "estimated"}


def bundle_json(bundle: Bundle) -> dict[str, Any]:
    manifest = bundle.manifest
    return {
        "model": manifest.model,
        "target": manifest.target,
        "format": manifest.format,
        "batch": manifest.batch,
        "seeded_weights": manifest.seeded,
        "application": (manifest.metadata.get("application") or {}).get("name"),
        "inputs": msgspec.to_builtins(manifest.inputs),
        "outputs": msgspec.to_builtins(manifest.outputs),
        "boundaries": manifest.boundaries,
        "calibration_cache": manifest.calibration_cache,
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


def print_bundle(bundle: Bundle, *, with_warnings: bool) -> None:
    manifest = bundle.manifest
    output.say(
        f"{bundle.path}: {manifest.model} for target {manifest.target}, batch {manifest.batch}, "
        f"application {manifest.application_name}"
    )
    if manifest.seeded:
        output.say(SEEDED)
    print_stages(manifest.stages, manifest.boundaries, manifest.report)
    print_findings(manifest.stages, manifest.report, with_warnings=with_warnings)
    _print_checks(manifest)
    _print_plans(bundle)


def print_stages(stages: Sequence[Stage], boundaries: Mapping[str, str], report: Report) -> None:
    if report.candidates:
        output.table(
            ["candidate", "streams", ">images/s", ">latency ms", ""],
            (
                [c.split, c.streams, f"{c.fps:.1f}", f"{c.latency_ms:.1f}", _BASIS[c.measured]]
                for c in report.candidates
            ),
        )
    for cut in report.cuts:
        output.say(f"Cut {cut}")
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
    output.table([*columns, *([">est. ms"] if estimated else []), "crossing the cut"], rows)
    if report.estimated_fps is not None:
        line = f"Estimated, not measured: {report.estimated_fps:.1f} images/s"
        line += f", bound by {report.bottleneck}" if report.bottleneck else ""
        if report.estimated_gpu_only_fps is not None:
            line += f"; on the GPU alone, {report.estimated_gpu_only_fps:.1f} images/s"
        output.say(f"{line}.")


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


def print_findings(stages: Sequence[Stage], report: Report, *, with_warnings: bool) -> None:
    if loadables := sum(stage.loadables for stage in stages):
        output.say(f"DLA loadables, predicted: {loadables}")
    for rewrite in report.rewrites:
        how = "Rewrote exactly" if rewrite.max_error is None else "Approximated"
        bound = "" if rewrite.max_error is None else f" (each within {rewrite.max_error:.1e})"
        output.say(f"{how}: {rewrite.name}{bound}, {_layers(rewrite.layers)}")
    for move in report.moves:
        output.say(f"Moved to the {move.to.upper()}: {layer_ranges(move.layers)}: {move.reason}")
    for lift in report.lifts:
        output.say(f"Kept in {lift.to.upper()}: {layer_ranges(lift.layers)}: {lift.reason}")
    if report.calibration is not None:
        share = sum(s.int8_macs for s in stages) / (sum(s.macs for s in stages) or 1)
        output.say(
            f"INT8: {share:.1%} of the multiply-adds, with ranges from {report.calibration}."
        )
    if report.accuracy is not None:
        output.say(_accuracy(report.accuracy))
    for warning in report.warnings if with_warnings else ():
        output.say(f"Warning: {warning}")


def _layers(layers: Sequence[int]) -> str:
    brief = layer_ranges(layers, most=len(layers))
    return brief if len(brief) < 40 else f"{len(layers)} layers from {layers[0]} to {layers[-1]}"


def _accuracy(accuracy: Accuracy) -> str:
    baseline = (
        "" if accuracy.float_score in (None, 1.0) else f" (float: {accuracy.float_score:.4f})"
    )
    samples = "held-out samples" if accuracy.held_out else "sample, which was also calibrated on"
    return (
        f"INT8 accuracy on {accuracy.samples} {samples}: {accuracy.measure} "
        f"{accuracy.int8_score:.4f}{baseline}, loss {accuracy.loss:.4f}.\n"
        "  This is simulated on ONNX Runtime, until jedic verify has run on the board."
    )


def _print_checks(manifest: Manifest) -> None:
    report = manifest.report
    if manifest.self_test is None:
        output.say("Not verified against the source model, and there is no self-test.")
    elif report.error is not None:
        approximate = any(rewrite.max_error is not None for rewrite in report.rewrites)
        output.say(
            f"Verified in float on ONNX Runtime: error {report.error:.2e} against the source model "
            f"(relative L2, end to end{', approximations included' if approximate else ''})."
        )


def _print_plans(bundle: Bundle) -> None:
    stages = bundle.manifest.stages
    for index, stage in enumerate(stages):
        for kind, plan in stage.plans.items():
            output.say(
                f"Plan of stage {index} for the {kind.upper()}: {plan.file} ({plan.backend})"
            )
            for name, layout in plan.layouts.items():
                output.say(f"  {name}: {layout}")
            for part in plan.fallbacks:
                output.say(
                    f"  TensorRT moved {layer_ranges(part.layers)} to the GPU: {part.reason}"
                )
            for reformat in plan.reformats:
                output.say(f"  reformat on the GPU: {reformat}")
    if any(not stage.plans and set(stage.devices) != {"cpu"} for stage in stages):
        path = shlex.quote(str(bundle.path))
        output.say(f"Plans are not built yet. On the target, run: jedic build {path}")
