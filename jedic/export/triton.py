"""Write a bundle as a Triton model repository: a model for each stage, and an ensemble.

NAME/config.pbtxt             the ensemble, which clients call
NAME_stage0/config.pbtxt      instance groups: one for each device
NAME_stage0/1/model.plan      or model.onnx
"""

from __future__ import annotations

import hashlib
import logging
import re
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple, Sequence

from jedic.bundle.manifest import Manifest, Stage, TensorSpec
from jedic.bundle.plans import Plan
from jedic.bundle.reader import Bundle, open_whole
from jedic.errors import InputError
from jedic.export.edges import with_plain_edges
from jedic.export.pbtxt import Message, Word, to_text
from jedic.export.replacement import RECORD, exporting
from jedic.files import StrPath
from jedic.mapping import kind_of
from jedic.overwriting import bears
from jedic.progress import Progress, no_progress

_MARK = "# Written by jedic export triton.\n"

_log = logging.getLogger(__name__)


class _Model(NamedTuple):
    name: str
    stage: Stage
    kind: str
    tensorrt: bool
    plan: Plan | None

    def dtype(self, tensor: TensorSpec) -> str:
        return tensor.dtype if self.plan is None else self.plan.layouts[tensor.name].dtype


def export_triton(
    path: StrPath,
    output: StrPath,
    *,
    name: str | None = None,
    plugins: Sequence[StrPath] = (),
    progress: Progress = no_progress,
) -> str:
    """Write the models into `output`, beside any others there. Return the ensemble's name.

    `plugins` and `progress` are for the plans that have to be built again for Triton.
    """
    if name is not None and name != _folder_name(name):
        raise InputError(f"{name!r} cannot name a model.", "Use letters, digits, '_' and '-'.")
    with open_whole(path) as bundle:
        name = name or _default_name(bundle.manifest.model)
        _refuse_other_models(Path(output), name, len(bundle.manifest.stages))
        with with_plain_edges(bundle, plugins=plugins, progress=progress) as plain:
            _write_models(plain, Path(output), name)
    return name


def _write_models(bundle: Bundle, output: Path, name: str) -> None:
    manifest = bundle.manifest
    models = [_model(f"{name}_stage{i}", manifest, s) for i, s in enumerate(manifest.stages)]
    ensemble = _ensemble(name, manifest, models)
    with exporting(output, f"{name}/{RECORD}") as new:
        _write_config(new / name, ensemble)
        # Even an ensemble needs a version, and git and many copies would drop an empty folder.
        (new / name / "1" / ".keep").touch()
        for model in models:
            _write_config(new / model.name, _stage_config(model))
            _copy_files(bundle, model, new / model.name / "1")
    _warn(models)


def _model(name: str, manifest: Manifest, stage: Stage) -> _Model:
    """Triton loads TensorRT's plans, but not those of TensorRT-RTX or of a plug-in."""
    kind = kind_of(stage.devices[0])
    plan = stage.plans.get(kind)
    usual = "tensorrt-rtx" if manifest.target == "rtx" else "tensorrt"
    tensorrt = kind != "cpu" and (plan.backend if plan else manifest.backend or usual) == "tensorrt"
    return _Model(name, stage, kind, tensorrt, plan if tensorrt else None)


def _stage_config(model: _Model) -> Message:
    stage = model.stage
    groups = []
    for device, count in Counter(stage.stream_devices()).items():
        if kind_of(device) == model.kind:
            group: Message = {"kind": Word("KIND_CPU" if device == "cpu" else "KIND_GPU")}
            if model.kind == "dla" and model.tensorrt:
                core = {"kind": Word("KIND_NVDLA"), "device_id": int(device[-1])}
                group["secondary_devices"] = core
            groups.append({**group, "count": count})
    return {
        "name": model.name,
        "platform": "tensorrt_plan" if model.tensorrt else "onnxruntime_onnx",
        "max_batch_size": 0,  # the batch is fixed, and part of each shape
        "input": [_tensor(tensor, model.dtype(tensor)) for tensor in stage.inputs],
        "output": [_tensor(tensor, model.dtype(tensor)) for tensor in stage.outputs],
        "instance_group": groups,
    }


def _ensemble(name: str, manifest: Manifest, models: list[_Model]) -> Message:
    dtypes: dict[str, str] = {}
    steps = []
    wanted = {
        t.name for tensors in (manifest.outputs, *(m.stage.inputs for m in models)) for t in tensors
    }
    for model in models:
        for tensor in (*model.stage.inputs, *model.stage.outputs):
            first = dtypes.setdefault(tensor.name, own := model.dtype(tensor))
            if first != own:
                raise InputError(
                    f"one stage has {tensor.name!r} as {first} and another as {own}.",
                    "Triton cannot convert it between them. Move the cut.",
                )
        steps.append(
            {
                "model_name": model.name,
                "model_version": -1,
                "input_map": [{"key": t.name, "value": t.name} for t in model.stage.inputs],
                "output_map": [
                    {"key": t.name, "value": t.name}
                    for t in model.stage.outputs
                    if t.name in wanted
                ],
            }
        )
    return {
        "name": name,
        "platform": "ensemble",
        "max_batch_size": 0,
        # Triton refuses an input that no step reads.
        "input": [_tensor(t, dtypes[t.name]) for t in manifest.inputs if t.name in dtypes],
        "output": [_tensor(t, dtypes[t.name]) for t in manifest.outputs],
        "ensemble_scheduling": {"step": steps},
    }


def _tensor(tensor: TensorSpec, dtype: str) -> Message:
    if tensor.shape is None:
        raise InputError(
            f"Triton needs the rank of {tensor.name!r}, which depends on the data.",
            "End the model before that tensor, or move the cut.",
        )
    data_type = Word("TYPE_" + dtype.replace("float", "fp").upper())
    dims = [-1 if size is None else size for size in tensor.shape]
    return {"name": tensor.name, "data_type": data_type, "dims": dims}


def _copy_files(bundle: Bundle, model: _Model, folder: Path) -> None:
    if model.plan is not None:
        shutil.copyfile(bundle.file(model.plan.file), folder / "model.plan")
        return
    graph = model.stage.cpu_graph if model.kind == "cpu" else model.stage.onnx
    shutil.copyfile(bundle.file(graph), folder / "model.onnx")
    for file in bundle.files:
        if file.startswith(f"{graph}."):  # external data, which the graph names
            shutil.copyfile(bundle.file(file), folder / Path(file).name)


def _write_config(folder: Path, config: Message) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(_MARK + to_text(config), "ascii")


def _refuse_other_models(output: Path, name: str, stages: int) -> None:
    """Our files would mix with those of someone else's model of the same name."""
    for folder in (output / name, *(output / f"{name}_stage{index}" for index in range(stages))):
        if folder.exists() and not bears(folder / "config.pbtxt", re.escape(_MARK.encode())):
            raise InputError(
                f"{folder} exists and was not written by jedic, so it will not be replaced.",
                "Choose another --name, or another folder with -o.",
            )


def _default_name(model: str) -> str:
    """Triton's names are ASCII. A digest keeps apart those that would lose letters."""
    stem = re.sub(r"\.(onnx|cfg)$", "", model)
    if stem.isascii():
        return _folder_name(stem)
    digest = hashlib.sha256(stem.encode(errors="replace")).hexdigest()[:8]
    return f"{_folder_name(stem)}-{digest}"


def _folder_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_-")[:100] or "model"


def _warn(models: list[_Model]) -> None:
    if any(model.tensorrt and model.plan is None for model in models):
        _log.warning(
            "the bundle has no plans yet, so Triton cannot load its TensorRT stages; they hold "
            "only model.onnx. On the board, run jedic build and export again."
        )
    for model in models:
        if {kind_of(device) for device in model.stage.devices} != {model.kind}:
            _log.warning(
                "a Triton model has one file, so %s uses only the %s.", model.name, model.kind
            )
        if model.kind != "cpu" and not model.tensorrt:
            _log.info("Triton cannot load the plan of %s, so ONNX Runtime runs it.", model.name)
