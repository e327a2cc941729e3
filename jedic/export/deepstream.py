"""Write a bundle for DeepStream's nvinfer, or if it has several stages, for nvinferserver.

config_infer.txt          with model.onnx, and calibration.cache for INT8 on a DLA
config_inferserver.txt    with triton/, a model repository
labels.txt
"""

from __future__ import annotations

import copy
import logging
import shutil
from pathlib import Path
from typing import Any, Sequence

from msgspec.structs import replace

from jedic import autobuild
from jedic.apps import Application
from jedic.apps.tasks.detector import as_detector
from jedic.apps.tasks.registry import open_application
from jedic.apps.tasks.storing import task_of, with_task
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, Stage, TensorSpec
from jedic.bundle.reader import Bundle, open_whole
from jedic.compiler.stages import describe_stages
from jedic.errors import InputError
from jedic.export import nvinfer
from jedic.export.replacement import exporting
from jedic.export.triton import export_triton
from jedic.files import StrPath, link_or_copy
from jedic.ir import Graph
from jedic.ir.nodes import PRECISION, is_float
from jedic.mapping import Assignment
from jedic.models import load
from jedic.models.calibration_cache import write_cache
from jedic.overwriting import claim_name
from jedic.passes.embed.deepstream import add_head, add_tail, needs_head
from jedic.passes.embed.driver import name_outputs
from jedic.passes.int8.scheme import RANGES
from jedic.passes.lowering import lower
from jedic.passes.partition.stages import StageGraph
from jedic.progress import Progress, no_progress
from jedic.targets import find_target

_CONFIGS = ("config_infer.txt", "config_inferserver.txt")
_ENGINES = f"{nvinfer.MODEL}_b*.engine"  # DeepStream's, which it would go on using

_log = logging.getLogger(__name__)


def export_deepstream(
    path: StrPath,
    output: StrPath,
    *,
    plugins: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> Path:
    """Write the files into `output`, in place of an earlier export. Return the configuration.

    `plugins` and `progress` are for the plans that a bundle of several stages needs built again.
    """
    output = Path(output)
    with open_whole(path) as bundle:
        _leave_out_resizing(bundle.manifest)
        app, is_split = _application(bundle), len(bundle.manifest.stages) > 1
        with exporting(output) as new:
            if is_split:
                config = _write_ensemble(
                    bundle, app, new, output, plugins=plugins, progress=progress
                )
            else:
                config = _write_model(bundle, app, new)
            (new / _CONFIGS[is_split]).write_text(config, "utf-8")
            (new / nvinfer.LABELS).write_text(nvinfer.labels(app), "utf-8")
    for engine in () if is_split else list(output.glob(_ENGINES)):
        engine.replace(stale := claim_name(engine.with_suffix(".stale")))
        _log.info("%s was built from an earlier graph, and is now %s.", engine, stale.name)
    for difference in nvinfer.differences(app, bundle.manifest):
        _log.warning("%s", difference)
    return output / _CONFIGS[is_split]


def _leave_out_resizing(manifest: Manifest) -> None:
    """DeepStream scales frames of any size itself, so it enters after what --frame-size adds."""
    if manifest.resized and (task := task_of(manifest)).embedding:
        embedding = replace(task.embedding, frame_size=None, resized=None)
        manifest.metadata = with_task(manifest.metadata, replace(task, embedding=embedding))
        del manifest.stages[: manifest.first_reader(manifest.picture_input)]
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


def _write_model(bundle: Bundle, app: Application, folder: Path) -> str:
    """nvinfer builds its own plan, so the precisions go into the graph and its configuration."""
    manifest, (stage,) = bundle.manifest, bundle.manifest.stages
    on_dla = stage.assignment.on_dla
    graph, ranges, _ = lower(
        load(bundle.path / stage.onnx),
        stage.precision,
        strongly_typed=False,
        dla=on_dla,
        io_types={},
    )
    graph.metadata = {RANGES: ranges}
    if needs_head(app, manifest.inputs[0].dtype):
        add_head(graph, app)
    add_tail(graph, app)
    if ranges:
        write_cache(folder / nvinfer.CACHE, ranges, find_target(manifest.target).tensorrt)
    pinned = (node for node in graph.nodes if node.attrs.get(PRECISION) == "fp32")
    # TensorRT refuses a float precision for a layer that computes indices.
    in_fp32 = [x.name for x in pinned if all(map(is_float, (*x.inputs[:1], *x.outputs)))]
    graph.metadata = {}
    graph.save(folder / nvinfer.MODEL)
    return nvinfer.infer_config(app, manifest, in_fp32, has_cache=bool(ranges))


def _write_ensemble(
    bundle: Bundle, app: Application, folder: Path, output: Path, **build_options: Any
) -> str:
    """The stages stay as they are, between a head and a tail that are stages of their own."""
    manifest = copy.deepcopy(bundle.manifest)
    has_plans = any(stage.plans for stage in manifest.stages)
    device = "cpu" if manifest.target == "cpu" else "gpu"
    with Draft(folder / "bundle") as draft:
        for file in manifest.files:
            if file.startswith("stages/"):
                link_or_copy(bundle.path / file, draft.file(file))
        if needs_head(app, manifest.inputs[0].dtype):
            manifest.stages.insert(0, _stage(draft, _head(app, manifest.inputs[0]), device))
            manifest.inputs = manifest.stages[0].inputs
        manifest.stages.append(_stage(draft, _tail(app, manifest.outputs), device))
        manifest.outputs, manifest.self_test = manifest.stages[-1].outputs, None
        for stage in manifest.stages:
            stage.plans = {}
        whole = draft.commit(manifest)
    if has_plans:
        whole = autobuild.build(whole, linear=True, **build_options)
    name = export_triton(whole, folder / nvinfer.REPOSITORY, **build_options)
    shutil.rmtree(whole.path)
    return nvinfer.server_config(app, manifest, name, output.absolute() / nvinfer.REPOSITORY)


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
