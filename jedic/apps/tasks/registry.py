"""Choose a model's application when it is compiled, and open it again from a bundle."""

from __future__ import annotations

import logging
import shlex
from contextlib import suppress
from typing import Any, Callable, Mapping, Sequence

import msgspec

from jedic import migrations
from jedic.apps.tasks.application import Application, BareTensors, Signature, Tensors
from jedic.apps.tasks.centernet import CenterNet
from jedic.apps.tasks.classify import Classify
from jedic.apps.tasks.darknet import Yolo, YoloHeads
from jedic.apps.tasks.dense import Depth, Enhance, Segment
from jedic.apps.tasks.detector import Detector
from jedic.apps.tasks.detr import Detr, RfDetr, RtDetr
from jedic.apps.tasks.evidence import known_preprocessing, read_metadata
from jedic.apps.tasks.exported import (
    DarknetOnnx,
    DeepStreamYolo,
    EndToEnd,
    Table,
    YoloV5,
    YoloV8,
    YoloX,
)
from jedic.apps.tasks.features import Extract
from jedic.apps.tasks.names import coco_names, exported_names, read_names
from jedic.apps.tasks.table import TableDetector
from jedic.apps.tasks.task import Task
from jedic.bundle.manifest import TensorSpec
from jedic.errors import InputError, choose, listed
from jedic.extensions import import_class, installed
from jedic.files import StrPath

ENTRY_POINTS = "jedic.applications"
SCORING_THRESHOLD = 0.005  # AP is the area under a curve that runs down to unlikely boxes

BUILT_IN: dict[str, type[Application]] = {
    "yolo": Yolo,
    "yolo-heads": YoloHeads,
    "yolov5": YoloV5,
    "yolov8": YoloV8,
    "yolox": YoloX,
    "end2end": EndToEnd,
    "deepstream-yolo": DeepStreamYolo,
    "darknet-onnx": DarknetOnnx,
    "detr": Detr,
    "rtdetr": RtDetr,
    "rfdetr": RfDetr,
    "table": Table,
    "centernet": CenterNet,
    "classify": Classify,
    "segment": Segment,
    "depth": Depth,
    "enhance": Enhance,
    "features": Extract,
    "tensors": BareTensors,
}
_ALIASES = {
    "yolov6": "yolov5", "yolov7": "yolov5", "yolov9": "yolov8", "yolo11": "yolov8",
    "yolov10": "end2end", "yolo26": "end2end", "dfine": "rtdetr", "deim": "rtdetr",
}  # fmt: skip
_NEUTRAL = ("table", "enhance", "features", "tensors")  # they claim nothing about the model

_log = logging.getLogger(__name__)


def configure(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    metadata: Mapping[str, Any],
    properties: Mapping[str, str],
    *,
    app: str | None = None,
    names: StrPath | Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
    traits: Mapping[str, Any] | None = None,
    probe: Callable[[], Tensors] = dict,
) -> dict[str, Any] | None:
    """Return the settings to store with a model, or None if it runs on bare tensors.

    `traits` are the facts that its graph shows, and `probe` runs it on a generated picture.
    """
    if embedded := metadata.get("application"):  # by convert --embed
        opened = open_application(embedded, inputs, outputs, app=app, options=options, names=names)
        return storable({**embedded, "options": opened.options, "names": opened.names})
    facts = {**read_metadata(metadata, properties), **(traits or {})}
    model = Signature(inputs, outputs, facts, probe)
    name = _confirm(_canonical(app), model) if app else _recognise(model)
    application = _create(name, model, options or {})
    if name == "tensors":
        if names is not None:
            raise InputError("bare tensors have no class names.", "Name an application with --app.")
        return None
    if not app and name == "features":
        _log.info("no application fits the outputs, so a run gives them as they are; see --app.")
    elif not app and "darknet" not in model.facts:
        _log.info(
            "the outputs look like those of the %s application%s; --app overrides that.",
            name,
            f" ({application.table.columns})" if isinstance(application, TableDetector) else "",
        )
    if names is None:
        carried = metadata.get("class_names") or exported_names(properties.get("names", ""))
        names = carried if application.classes in (0, len(carried)) else []
        if carried and not names and isinstance(application, TableDetector):
            _log.warning(
                "the model names %s, but its outputs are read as %d classes. If other columns are "
                "among the scores, say which with --app-option columns=...; else give --names.",
                listed(carried, 3),
                application.classes,
            )
    _give_names(application, names)
    basis = _basis(name, model, options or {})
    return storable(Task(name, application.options, list(application.names), facts, basis))


def storable(settings: object) -> dict[str, Any]:
    stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings))
    return stored


def read_task(settings: Mapping[str, Any]) -> Task:
    try:
        return msgspec.convert(settings, Task)
    except msgspec.ValidationError as error:
        raise InputError(
            f"the bundle's application settings are damaged: {error}.", "Compile the model again."
        ) from None


def open_application(
    settings: Mapping[str, Any] | None,
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    *,
    app: str | None = None,
    options: Mapping[str, Any] | None = None,
    names: StrPath | Sequence[str] | None = None,
    scoring: bool = False,
) -> Application:
    """Open the application of `settings`, or `app` in its place, with `options` laid over it.

    A class that only the settings name is never imported: they may be a stranger's.
    """
    stored = read_task(settings or {"name": "tensors"})
    stored.options = migrations.application_options(stored.name, stored.options)
    name = _canonical(app) if app else stored.name
    if not app and ":" in name:
        raise InputError(
            f"this bundle's application is the Python class {name}, which is not run unasked.",
            f"If you trust that code, add: --app {shlex.quote(name)}",
        )
    # The same class may have moved, as from a laptop to the board.
    same = name.rpartition(":")[2] == stored.name.rpartition(":")[2]
    model, options = Signature(inputs, outputs, stored.facts), options or {}
    if (embedding := stored.embedding) is not None and name != "tensors":
        model = Signature(embedding.inputs, embedding.outputs, stored.facts, embedding=embedding)
        if not same:
            raise _compiled_in(f"the application {stored.name}")
    application = _create(name, model, options, stored.options if same else {}, scoring=scoring)
    if model.embedding is not None:
        now = storable(application.options)
        if changed := [key for key in model.embedding.fixed if now[key] != stored.options[key]]:
            raise _compiled_in(f"the option {changed[0]}")
    if not same and application.takes_images:
        _log.info(Task(name, application.options, basis=_basis(name, model, options)).describe())
    if names is None and application.classes in (0, len(stored.names)):
        names = stored.names
    _give_names(application, [] if names is None else names)
    return application


def _compiled_in(what: str) -> InputError:
    return InputError(
        f"{what} cannot be changed, as --embed has made it a part of the graph.",
        "Give the change to jedic compile, with the model as it was before --embed.",
    )


def _create(
    name: str,
    model: Signature,
    options: Mapping[str, Any],
    stored: Mapping[str, Any] | None = None,
    *,
    scoring: bool = False,
) -> Application:
    kind = _find(name)
    lowered = {"threshold": SCORING_THRESHOLD} if scoring and issubclass(kind, Detector) else {}
    known = known_preprocessing(model)[0] if name in BUILT_IN and kind.takes_images else {}
    application = kind(model, {**known, **(stored or {}), **lowered, **options})
    if name in BUILT_IN and not _fills_every_input(application):
        raise application.mismatch("a model whose only input is the image")
    return application


def _fills_every_input(application: Application) -> bool:
    constants = application.constants if isinstance(application, TableDetector) else ()
    return not application.takes_images or len(application.model.inputs) == 1 + len(constants)


def _readings(model: Signature) -> list[str]:
    """Return the applications that the model may be meant for."""
    if model.layout is None or not model.outputs:
        return []
    fitting = []
    for name in (name for name, kind in BUILT_IN.items() if kind.recognises(model)):
        with suppress(InputError):
            _create(name, model, {})
            fitting.append(name)
    return fitting


def _recognise(model: Signature) -> str:
    fitting = _readings(model)
    if len(fitting) > 1:
        _log.warning(
            "the outputs can be read in more than one way, so no application was chosen. Give %s.",
            " or ".join(f"--app {name}" for name in fitting),
        )
    # An edited tail means nothing known, but the model still wants its pictures as it did.
    is_edited = not fitting and len(model.inputs) == 1 and {"darknet", "task"} & model.facts.keys()
    if is_edited and known_preprocessing(model)[1]:
        return "features"
    return fitting[0] if len(fitting) == 1 else "tensors"


def _confirm(name: str, model: Signature) -> str:
    """Refuse a choice that the model's metadata contradicts."""
    is_judged = "task" in model.facts and name in BUILT_IN and name not in _NEUTRAL
    if is_judged and (fitting := _readings(model)) and name not in fitting:
        raise InputError(
            f"--app {name} contradicts the model, whose metadata (task: {model.facts['task']}) and "
            f"outputs are those of {fitting[0]}.",
            "Leave --app out, or describe the outputs yourself with --app table.",
        )
    return name


def _basis(name: str, model: Signature, options: Mapping[str, Any]) -> str:
    """Say where the pre-processing came from."""
    if {"scale", "mean", "std"} & options.keys():
        return "as given"
    if name not in BUILT_IN:
        return "the application's own"
    return known_preprocessing(model)[1] or (
        f"a guess, from what is usual for {name}: if the model was trained otherwise, "
        "set channels, scale, mean and std with --app-option"
    )


def _give_names(application: Application, names: StrPath | Sequence[str]) -> None:
    given = read_names(names)
    if not given and isinstance(application, Detector):
        given = coco_names(application.classes)
    if isinstance(application, Classify) and (len(given), application.classes) == (1000, 1001):
        given.insert(0, "background")
    if (len(given), application.classes) == (80, 91):  # DETR's classes are COCO's ids
        given = coco_names(91, given)
    if given and application.classes not in (0, len(given)):
        where = "the list" if isinstance(names, (list, tuple)) else names
        raise InputError(
            f"{where} has {len(given)} names, but the model has {application.classes} classes.",
            "Give one name for each class, in the model's order.",
        )
    application.names = given


def _canonical(name: str) -> str:
    name = name.strip()
    if ":" in name:
        return name
    if name.lower() not in (*BUILT_IN, *_ALIASES):
        return choose("application", name, [*BUILT_IN, *installed(ENTRY_POINTS)])
    return _ALIASES.get(name.lower(), name.lower())


def _find(name: str) -> type[Application]:
    name = _canonical(name)
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = name if ":" in name else installed(ENTRY_POINTS)[name]
    kind: type[Application] = import_class(path, Application, "application")
    return kind
