"""The built-in applications by name, and how to tell which of them a model is meant for."""

from __future__ import annotations

from typing import Callable, Collection, NamedTuple, Sequence

from msgspec.structs import asdict

from jedic.apps.tasks import darknet, dense, detr, exported, final_boxes
from jedic.apps.tasks.application import Application, BareTensors, Extract
from jedic.apps.tasks.classify import Classify, classify
from jedic.apps.tasks.evidence import Signature
from jedic.apps.tasks.heat_maps import CenterNet, centernet
from jedic.apps.tasks.segment import Segment, segment
from jedic.apps.tasks.table import TableDetector
from jedic.apps.tasks.task import Outputs, Reading
from jedic.errors import InputError, choose
from jedic.extensions import import_class, installed

ENTRY_POINTS = "jedic.applications"


class Family(NamedTuple):
    """`recognise` returns the readings that fit a model. It raises if the model cannot be one."""

    application: type[Application]
    recognise: Callable[[Signature], Sequence[Reading]] = lambda model: [Reading(Outputs())]


FAMILIES = {
    "yolo": Family(darknet.Yolo, darknet.yolo),
    "yolo-heads": Family(darknet.YoloHeads, darknet.yolo_heads),
    "yolov5": Family(TableDetector, exported.yolov5),
    "yolov8": Family(TableDetector, exported.yolov8),
    "yolox": Family(TableDetector, exported.yolox),
    "end2end": Family(TableDetector, final_boxes.end2end),
    "deepstream-yolo": Family(TableDetector, exported.deepstream_yolo),
    "darknet-onnx": Family(TableDetector, exported.darknet_onnx),
    "mmdeploy": Family(TableDetector, final_boxes.mmdeploy),
    "paddle": Family(TableDetector, final_boxes.paddle),
    "detr": Family(TableDetector, detr.detr),
    "rtdetr": Family(TableDetector, detr.rtdetr),
    "rfdetr": Family(TableDetector, detr.rfdetr),
    "table": Family(TableDetector, exported.table),
    "centernet": Family(CenterNet, centernet),
    "classify": Family(Classify, classify),
    "segment": Family(Segment, segment),
    "depth": Family(dense.Depth, dense.depth),
    "enhance": Family(dense.Enhance, dense.enhance),
    "features": Family(Extract),
    "tensors": Family(BareTensors),
}
_ALIASES = {
    "yolov6": "yolov5", "yolov7": "yolov5", "yolov9": "yolov8", "yolo11": "yolov8",
    "yolov10": "end2end", "yolo26": "end2end", "yolo-nas": "end2end", "dfine": "rtdetr",
    "deim": "rtdetr",
}  # fmt: skip
NEUTRAL = ("table", "enhance", "features", "tensors")  # they claim nothing about the model


class Match(NamedTuple):
    """An application, and how it reads a model."""

    name: str
    application: type[Application]
    model: Signature  # without any outputs that were added to it
    reading: Reading


def evident_matches(model: Signature, fits: Callable[[Match], bool]) -> list[Match]:
    """Return what the model can only be meant for. If that is several, none can be chosen."""
    if model.layout is None or not model.outputs:
        return []
    declared = model.configuration.application if model.configuration else ""
    for part in _parts(model):
        matches = [x for name in FAMILIES if name not in NEUTRAL for x in _if_any(name, part)]
        evident = [match for match in matches if match.reading.is_evident and fits(match)]
        named = [match for match in matches if match.name == declared and fits(match)]
        # A configuration beside a model that is evidently of another kind is some other model's.
        if named and (not evident or declared in (match.name for match in evident)):
            return named
        if evident:
            return evident
    return []


def match_of(name: str, model: Signature, options: Collection[str] = ()) -> Match:
    """Return how an application that the user has named reads the model, given these options."""
    matches = []
    if name in FAMILIES and name not in NEUTRAL and "columns" not in options and model.layout:
        found = ([x for x in _if_any(name, part) if x.reading.is_evident] for part in _parts(model))
        matches = next(filter(None, found), [])
    matches = matches or matches_of(name, model)
    if not _differences(matches) <= {*options}:
        raise InputError(
            "the outputs can be read in more than one way.",
            model.describe(),
            f"Say which: {flags_for(matches)}",
        )
    return matches[0]


def matches_of(name: str, model: Signature) -> list[Match]:
    """Return each way in which an application can read all of a model's outputs."""
    if name in FAMILIES:
        application, recognise = FAMILIES[name]
    else:
        path = name if ":" in name else installed(ENTRY_POINTS)[name]
        application = import_class(path, Application, "application")
        usual = Family(application, lambda model: [Reading(application.usual_decoder)])
        _, recognise = FAMILIES["yolo"] if issubclass(application, darknet.Yolo) else usual
    if application.takes_images and model.layout is None:
        raise model.mismatch("a first input that is a grey or colour image, NCHW or NHWC")
    return [Match(name, application, model, reading) for reading in recognise(model)]


def flags_for(matches: Sequence[Match]) -> str:
    """Return the flags that would choose each."""
    flags = []
    for match in matches:
        keys = _differences([each for each in matches if each.name == match.name])
        own = (f"--app-option {key}={getattr(match.reading.decoder, key)}" for key in sorted(keys))
        flags.append(" ".join([f"--app {match.name}", *own]))
    return ", or ".join(flags)


def full_name(name: str) -> str:
    """Return an application's own name, for any spelling or alias of it."""
    name = name.strip()
    if ":" in name:
        return name
    if name.lower() not in (*FAMILIES, *_ALIASES):
        return choose("application", name, [*FAMILIES, *installed(ENTRY_POINTS)])
    return _ALIASES.get(name.lower(), name.lower())


def _differences(matches: Sequence[Match]) -> set[str]:
    first, *others = (asdict(match.reading.decoder) for match in matches)
    return {key for key, value in first.items() if any(other[key] != value for other in others)}


def _if_any(name: str, model: Signature) -> list[Match]:
    try:
        return matches_of(name, model)
    except InputError:
        return []


def _parts(model: Signature) -> list[Signature]:
    """Return the model without outputs that may have been added to it, the likeliest first.

    Those are inner tensors, what is derived from its own, and last ones that need no weights of
    their own. A model that says what it is can have any others after its own.
    """
    evidence, names = model.evidence, [tensor.name for tensor in model.all_outputs]
    is_told = evidence.task or (model.configuration and model.configuration.application)
    kept = [[name for name in names if name not in (*evidence.taps, *evidence.derived)]]
    kept += [names] * (names not in kept)
    for outputs in kept:  # which grows
        if len(outputs) > 1 and (is_told or outputs[-1] in evidence.weightless):
            kept += [outputs[:-1]] * (outputs[:-1] not in kept)
    return [model.without([x for x in names if x not in outputs]) for outputs in kept if outputs]
