"""Write a bundle for DeepStream's nvinfer, or if it is not one TensorRT plan, for nvinferserver.

config_infer.txt          with model.engine
config_inferserver.txt    with triton/, a model repository
labels.txt
"""

from __future__ import annotations

import copy
import logging
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Sequence

from msgspec.structs import replace

from jedic import autobuild
from jedic.apps import Application
from jedic.apps.tasks.detector import as_detector
from jedic.apps.tasks.registry import open_application
from jedic.apps.tasks.storing import task_of, with_task
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, Stage, TensorSpec, plan_kinds
from jedic.bundle.reader import Bundle, open_whole
from jedic.compiler.stage_files import describe_stages, write_stage
from jedic.errors import InputError, JedicError
from jedic.export import nvinfer
from jedic.export.edges import require_plugins
from jedic.export.replacement import exporting, refuse_edited
from jedic.export.triton import export_triton
from jedic.files import StrPath, link_or_copy
from jedic.ir import Graph
from jedic.mapping import Assignment
from jedic.models import load
from jedic.passes.embed.deepstream_ends import add_head, add_tail, needs_head
from jedic.passes.embed.ends import name_outputs
from jedic.passes.outline import edges_of
from jedic.passes.partition.stages import StageGraph
from jedic.progress import Progress, no_progress
from jedic.runtime.loaders import backend_name
from jedic.runtime.loading import usable_loader

_log = logging.getLogger(__name__)


def export_deepstream(
    path: StrPath,
    output: StrPath,
    *,
    plugins: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Path:
    """Write the files into `output`, in place of an earlier export. Return the configuration.

    The plans are built anew, since their inputs and outputs are not the bundle's.
    """
    building: dict[str, Any] = {"plugins": plugins, "progress": progress}
    with open_whole(path) as bundle, TemporaryDirectory(prefix="jedic-") as scratch:
        bundle.require_graphs("the export")
        _leave_out_resizing(manifest := bundle.manifest)
        app = _application(bundle)
        _require_a_batch_that_fits(manifest)
        if _uses_tensorrt(manifest):
            _require_the_board(manifest)
            require_plugins(manifest, plugins)
            usual = nvinfer.CONFIG if _is_one_plan(manifest) else nvinfer.SERVER_CONFIG
            refuse_edited(Path(output), (usual, nvinfer.LABELS))  # before the long build
        fitted = _fitted_to_deepstream(bundle, app, Path(scratch, "bundle"))
        if _uses_tensorrt(manifest):
            fitted = autobuild.build(fitted, linear=True, **building)
            _require_a_batch_that_fits(fitted.manifest)  # the build may have added a cpu stage
        with exporting(Path(output)) as new:
            config = _write_files(fitted, app, new, building)
    for difference in nvinfer.differences(app, manifest, is_one_plan=config == nvinfer.CONFIG):
        _log.warning("%s", difference)
    return Path(output, config)


def _write_files(fitted: Bundle, app: Application, folder: Path, building: dict[str, Any]) -> str:
    """Return the configuration's name."""
    manifest = fitted.manifest
    if _is_one_plan(manifest):
        (plan,) = manifest.stages[0].plans.values()
        shutil.copyfile(fitted.file(plan.file), folder / nvinfer.ENGINE)
        name, config = nvinfer.CONFIG, nvinfer.infer_config(app, manifest)
    else:
        ensemble = export_triton(fitted, folder / nvinfer.REPOSITORY, **building)
        name, config = nvinfer.SERVER_CONFIG, nvinfer.server_config(app, ensemble)
    (folder / name).write_text(config, "utf-8")
    (folder / nvinfer.LABELS).write_text(nvinfer.labels(app), "utf-8")
    return name


def _uses_tensorrt(manifest: Manifest) -> bool:
    return any(map(plan_kinds, manifest.stages)) and backend_name(manifest, None) == "tensorrt"


def _is_one_plan(manifest: Manifest) -> bool:
    first, *others = manifest.stages
    return _uses_tensorrt(manifest) and not others and first.devices[0] != "cpu"


def _require_the_board(manifest: Manifest) -> None:
    if (absence := usable_loader(manifest, None)[1]) is not None:
        raise JedicError(
            f"DeepStream needs plans for target {manifest.target}, but {absence.message}",
            "Copy the bundle to the board, and export it there.",
        )


def _require_a_batch_that_fits(manifest: Manifest) -> None:
    if manifest.batch > 1 and not _is_one_plan(manifest):
        devices = ", ".join("+".join(stage.devices) for stage in manifest.stages)
        raise InputError(
            f"this bundle's stages ({devices}) are not one TensorRT plan, so it needs "
            f"nvinferserver, which would fail whenever fewer than {manifest.batch} frames come.",
            "Compile it with --batch 1.",
        )


def _leave_out_resizing(manifest: Manifest) -> None:
    """DeepStream scales frames of any size itself, so it enters after what --frame-size adds."""
    if manifest.resized and (task := task_of(manifest)).embedding:
        embedding = replace(task.embedding, frame_size=None, resized=None)
        manifest.metadata = with_task(manifest.metadata, replace(task, embedding=embedding))
        del manifest.stages[: manifest.first_reader(manifest.image_input)]
        manifest.inputs, manifest.resized = manifest.entries(resized=True), []


def _application(bundle: Bundle) -> Application:
    manifest, task = bundle.manifest, task_of(bundle.manifest)
    app = open_application(manifest) if task.is_built_in else None
    if app is None or app.kind not in ("classification", "detection"):
        raise InputError(
            f"DeepStream's parsers read jedic's own detectors and classifiers, not {task.name}.",
            "For any other model, use: jedic export triton",
        )
    task.require_settled()
    if len(manifest.inputs) > 1:
        raise InputError(
            f"DeepStream fills only the image, and there is also {manifest.inputs[1].name}.",
            "Export it without that input, and compile that.",
        )
    if (detector := as_detector(app)) and "angle" in detector.extras:
        raise InputError("DeepStream's parser has no rotated boxes.", "Use: jedic export triton")
    if not (app.classes or app.names):
        raise InputError(
            "DeepStream needs the number of classes, which this model does not tell.",
            "Compile it with --names FILE.",
        )
    return app


def _fitted_to_deepstream(bundle: Bundle, app: Application, place: Path) -> Bundle:
    """Return a copy without plans that takes DeepStream's input, and ends as its parsers want."""
    manifest = copy.deepcopy(bundle.manifest)
    manifest.self_test = manifest.calibration_cache = None
    for stage in manifest.stages:
        stage.plans = {}
    with Draft(place) as draft:
        (_extend_the_stage if len(manifest.stages) == 1 else _add_stages)(
            bundle, app, manifest, draft
        )
        manifest.outputs = manifest.stages[-1].outputs
        return draft.commit(manifest)


def _extend_the_stage(bundle: Bundle, app: Application, manifest: Manifest, draft: Draft) -> None:
    """nvinfer runs one plan, on one device."""
    (stage,) = manifest.stages
    graph = load(bundle.file(stage.onnx))
    if needs_head(app, manifest.inputs[0].dtype):
        add_head(graph, app)
    add_tail(graph, app)
    stage.devices, (stage.inputs, stage.outputs) = stage.devices[:1], edges_of(graph)
    manifest.inputs = stage.inputs
    write_stage(draft, stage, graph)


def _add_stages(bundle: Bundle, app: Application, manifest: Manifest, draft: Draft) -> None:
    device = "cpu" if manifest.target == "cpu" else "gpu"
    for file in manifest.files:
        if file.startswith("stages/"):
            link_or_copy(bundle.file(file), draft.file(file))
    if needs_head(app, manifest.inputs[0].dtype):
        manifest.stages.insert(0, _stage(draft, _head(app, manifest.inputs[0]), device))
        manifest.inputs = manifest.stages[0].inputs
    manifest.stages.append(_stage(draft, _tail(app, manifest.outputs), device))


def _head(app: Application, entry: TensorSpec) -> Graph:
    head = Graph(name="head")
    pixels = head.add_input(f"{entry.name}_from_deepstream", entry.static_shape or (), entry.dtype)
    with head.append(layer="head") as new:
        head.add_output(new.op("Identity", pixels))  # stands for the network, and then goes
    add_head(head, app)
    name_outputs(head, {entry.name: head.nodes[-1].inputs[0]})
    return head


def _tail(app: Application, outputs: Sequence[TensorSpec]) -> Graph:
    tail = Graph(name="tail")
    for tensor in outputs:
        if tensor.static_shape is not None:
            tail.add_input(tensor.name, tensor.static_shape, tensor.dtype)
    add_tail(tail, app)
    tail.gs.inputs = [tensor for tensor in tail.inputs if tensor.outputs]
    return tail


def _stage(draft: Draft, graph: Graph, device: str) -> Stage:
    (stage,) = describe_stages([StageGraph(graph, Assignment((device,), precision="fp32"))])
    stage = replace(stage, onnx=f"stages/{graph.name}.onnx")
    graph.save(draft.file(stage.onnx))
    return stage
