"""The configurations of DeepStream's nvinfer and nvinferserver, and their labels."""

from __future__ import annotations

import logging
import re
from typing import Iterator

from jedic.apps import Application
from jedic.apps.tasks.detector import as_detector
from jedic.apps.tasks.embedded import USUAL_CANDIDATES
from jedic.bundle.manifest import Manifest
from jedic.errors import listed
from jedic.export.pbtxt import Message, Word, to_text
from jedic.passes.embed.deepstream_ends import feed_of

_MARK = "# Written by jedic export deepstream.\n"
CONFIG, ENGINE, LABELS = "config_infer.txt", "model.engine", "labels.txt"
SERVER_CONFIG, REPOSITORY = "config_inferserver.txt", "triton"

_PARSER = "NvDsInferParseCustomTfSSD"
_PARSERS = "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so"
_COLOURS = ("RGB", "BGR", "GRAY")  # in the order of model-color-format
_NMS, _NO_CLUSTERING = 2, 4
_ON_THE_GPU = 1  # A Jetson scales on its VIC by default, which fails beyond a factor of 16.

_log = logging.getLogger(__name__)


def infer_config(app: Application, manifest: Manifest) -> str:
    """It names no model, so that nvinfer never builds an engine, which would lose precisions."""
    feed, (device,) = feed_of(app), manifest.stages[0].devices
    keeps_shape, is_centred = _letterbox(app)
    keys: dict[str, object] = {
        "gie-unique-id": 1,
        "process-mode": 1,
        "model-engine-file": ENGINE,
        "labelfile-path": LABELS,
        "batch-size": manifest.batch,
        "model-color-format": _COLOURS.index(_colour(app)),
        "net-scale-factor": feed.scale,
        "offsets": ";".join(map(str, feed.offsets)),
        "maintain-aspect-ratio": keeps_shape,
        "symmetric-padding": is_centred,
        "scaling-filter": int(app.options["interpolation"] != "nearest"),
        "scaling-compute-hw": _ON_THE_GPU,
    }
    if device.startswith("dla"):
        keys.update({"enable-dla": 1, "use-dla-core": device[-1]})
    groups = {"property": keys}
    if app.kind == "detection":
        keys.update(
            {
                "network-type": 0,
                "num-detected-classes": _classes(app),
                "parse-bbox-func-name": _PARSER,
                "custom-lib-path": _PARSERS,
                "cluster-mode": _NMS if _overlap(app) < 1 else _NO_CLUSTERING,
            }
        )
        groups["class-attrs-all"] = {
            "pre-cluster-threshold": app.options["threshold"],
            "nms-iou-threshold": _overlap(app),
            "topk": app.options["max_detections"],
        }
    else:
        keys.update({"network-type": 1, "classifier-threshold": 0})
    return _MARK + "\n".join(
        f"[{group}]\n" + "".join(f"{key}={value}\n" for key, value in settings.items())
        for group, settings in groups.items()
    )


def server_config(app: Application, ensemble: str) -> str:
    feed, (keeps_shape, is_centred) = feed_of(app), _letterbox(app)
    models = {"root": REPOSITORY, "strict_model_config": Word("true")}
    config: Message = {
        "unique_id": 1,
        "gpu_ids": [0],
        "max_batch_size": 1,
        "backend": {"triton": {"model_name": ensemble, "version": -1, "model_repo": models}},
        "preprocess": {
            "network_format": Word(f"IMAGE_FORMAT_{_colour(app)}"),
            "tensor_order": Word("TENSOR_ORDER_LINEAR"),
            "maintain_aspect_ratio": keeps_shape,
            "symmetric_padding": is_centred,
            "frame_scaling_filter": int(app.options["interpolation"] != "nearest"),
            "frame_scaling_hw": Word("FRAME_SCALING_HW_GPU"),
            "normalize": {"scale_factor": feed.scale, "channel_offsets": feed.offsets},
        },
        "postprocess": {"labelfile_path": LABELS},
    }
    if app.kind == "detection":
        nms = {
            "confidence_threshold": app.options["threshold"],
            "iou_threshold": _overlap(app),
            "topk": app.options["max_detections"],
        }
        simple = {"threshold": app.options["threshold"]}
        config["postprocess"]["detection"] = {
            "num_detected_classes": _classes(app),
            "custom_parse_bbox_func": _PARSER,
            **({"nms": nms} if _overlap(app) < 1 else {"simple_cluster": simple}),
        }
        config["custom_lib"] = {"path": _PARSERS}
    else:
        config["postprocess"]["classification"] = {"threshold": 0}
    control = {"process_mode": Word("PROCESS_MODE_FULL_FRAME")}
    return _MARK + to_text({"infer_config": config, "input_control": control})


def labels(app: Application) -> str:
    """A detector has a line for each class, and a classifier one line for all."""
    names = [app.name_of(index) for index in range(_classes(app))]
    plain = [re.sub(r"[;\r\n]", ",", name) or str(index) for index, name in enumerate(names)]
    if changed := [repr(name) for name, new in zip(names, plain) if name != new]:
        _log.warning("a label cannot be empty or hold a semicolon, so %s changed.", listed(changed))
    return ("\n" if app.kind == "detection" else ";").join(plain) + "\n"


def differences(app: Application, manifest: Manifest, *, is_one_plan: bool) -> Iterator[str]:
    """Say where DeepStream cannot do as `jedic run` does."""
    options = app.options
    if _letterbox(app)[0] and options["pad"]:
        yield (
            f"DeepStream pads with black, and this bundle with {options['pad']:g}. To calibrate "
            "and score as it will run, compile with: --app-option pad=0"
        )
    if options["resize"] == "crop":
        yield "DeepStream stretches an image before its centre is cut out, where jedic does not."
    if options["interpolation"] not in ("linear", "nearest"):
        yield f"DeepStream resizes bilinearly, and not with {options['interpolation']}'s filter."
    if (detector := as_detector(app)) and detector.nms_beta is not None:
        yield "DeepStream suppresses by plain IoU, and this bundle by DIoU."
    if detector and detector.extras:
        yield "DeepStream's parser reads only boxes, so masks and keypoints are left out."
    if len(manifest.stages) == 1 and len(devices := manifest.stages[0].devices) > 1:
        yield f"a single stage runs as one plan, so only {devices[0]} is used."
    if is_one_plan and _overlap(app) < 1 and (most := options["max_detections"]) < USUAL_CANDIDATES:
        yield f"nvinfer keeps up to {most} boxes of each class, and jedic as many in all."
    if manifest.seeded:
        yield "the weights are seeded, not trained: the results will mean nothing."


def _classes(app: Application) -> int:
    return app.classes or len(app.names)


def _colour(app: Application) -> str:
    own = app.preprocessor
    return "GRAY" if own.layout.channels == 1 else own.settings.channels.upper()


def _letterbox(app: Application) -> tuple[int, int]:
    resize = app.options["resize"]
    return int(resize.startswith("letterbox")), int(resize == "letterbox")


def _overlap(app: Application) -> float:
    return float(app.options.get("nms", 1))
