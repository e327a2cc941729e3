"""Files, bundles and the zoo, as graphs."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Union

from onnx import ModelProto

from jedic import limits
from jedic.apps.tasks.configuration import Configuration
from jedic.bundle.reader import Bundle, files_of, is_bundle
from jedic.errors import InputError, wrong_kind
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.wire import external_files
from jedic.limits import whole_number
from jedic.models.input_shapes import ShapeOption, fix_inputs, only_shape, parse_shapes
from jedic.models.joined_stages import load_bundle
from jedic.models.onnx import load_onnx, proto_name
from jedic.text import require_file

Model = Union[StrPath, Graph, ModelProto]  # a path may be a bundle's, or zoo:NAME

_ZOO = "zoo:"
_DARKNET = (".cfg", ".txt")
_OTHER_FORMATS = (
    ".caffemodel", ".ckpt", ".engine", ".h5", ".keras", ".plan", ".pt", ".pth", ".safetensors",
    ".tflite", ".trt",
)  # fmt: skip


def load(
    model: Model,
    *,
    weights: StrPath | None = None,
    input_shape: ShapeOption = None,
    batch: int | None = None,
    classes: int | None = None,
) -> Graph:
    """Load `x.onnx`, `x.cfg` (with `x.weights`, unless `weights` is given) or `zoo:NAME`.

    The model may also be an `onnx.ModelProto`, a bundle, or a graph, which is copied.
    `input_shape` is a shape such as "1x3x416x416" or (1, 3, 416, 416), or a dict of them by input
    name. `classes` applies to zoo networks.
    """
    return load_model(model, weights, input_shape, batch, classes, shapes_only=False)


def load_model(
    model: Model,
    weights: StrPath | None,
    input_shape: ShapeOption,
    batch: int | None,
    classes: int | None,
    *,
    shapes_only: bool,
    configuration: Configuration | None = None,
) -> Graph:
    """Like `load`. With `shapes_only`, a darknet or zoo network needs no weights."""
    spec, shapes = _path_of(model), parse_shapes(input_shape)
    if not isinstance(weights or "", (str, os.PathLike)):
        raise wrong_kind(weights, "a path", "Give weights= a darknet file or a tkDNN folder.")
    weights_path = None if weights is None else Path(weights)
    if batch is not None:
        batch = whole_number("--batch", batch, 1, limits.BATCH)
    if spec is None or is_bundle(spec):
        if weights is not None or classes is not None:
            raise InputError(
                f"{model_name(model)} already has its weights and classes.",
                "Give them with a cfg or zoo:NAME.",
            )
        if isinstance(model, ModelProto):
            return load_onnx(model, shapes, batch, configuration)
        graph = model.copy() if isinstance(model, Graph) else load_bundle(Bundle(model))
        graph.refresh()  # the user may have edited it through GraphSurgeon
        if batch is not None or shapes:
            fix_inputs(graph, shapes, batch)
        return graph
    if spec.lower().startswith(_ZOO):
        from jedic.models.zoo import load_zoo

        return load_zoo(
            spec[len(_ZOO) :],
            weights_path,
            input_shape=only_shape(shapes),
            batch=batch,
            classes=classes,
            shapes_only=shapes_only,
        )

    path = Path(spec)
    _refuse_usual_slips(spec)
    require_file(path, "a model: x.onnx, x.cfg or zoo:NAME")
    if classes is not None:
        raise InputError(f"{path} has its own number of classes.", "Use --classes with zoo:NAME.")
    if path.suffix.lower() in _DARKNET:
        from jedic.models.darknet import load_darknet

        return load_darknet(
            path, weights_path, input_shape=only_shape(shapes), batch=batch, shapes_only=shapes_only
        )
    if weights is not None:
        raise InputError(f"{path} holds its own weights.", "Use --weights with a cfg or zoo:NAME.")
    return load_onnx(path, shapes, batch, configuration)


def _path_of(model: Model) -> str | None:
    """Return None for a model in memory."""
    if isinstance(model, (Graph, ModelProto)):
        return None
    if not isinstance(model, (str, os.PathLike)):
        hint = "Give x.onnx, x.cfg, zoo:NAME, a bundle, a jedic.Graph or an onnx.ModelProto."
        raise wrong_kind(model, "a model", hint)
    return os.fspath(model)


def _refuse_usual_slips(spec: str) -> None:
    path = Path(spec)
    if path.suffix.lower() == ".weights":
        raise InputError(
            f"{path} holds only weights.",
            f"Give the network's cfg, and add: --weights {shlex.quote(spec)}",
        )
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(
            f"{path} is not a model that jedic reads: x.onnx, x.cfg or zoo:NAME.",
            "Export the model to ONNX from the framework that trained it.",
        )
    if not path.exists():
        from jedic.models.zoo.catalog import MODELS

        if spec.lower() in MODELS:
            raise InputError(f"{path} does not exist.", f"Did you mean {_ZOO}{spec.lower()}?")


def model_files(model: Model, weights: StrPath | None) -> list[StrPath]:
    """Return the files that a model may be read from."""
    if (spec := _path_of(model)) is None:
        return []
    if is_bundle(spec):
        return [*files_of(Bundle(spec))]
    path, weights = Path(spec), Path(weights or _weights_beside(spec))
    files: list[StrPath] = [path, weights]
    with suppress(OSError):  # loading it says what is wrong with the path
        files += [*weights.glob("*.bin"), *weights.glob("layers/*.bin")]
        if path.suffix.lower() in _DARKNET:
            files += path.parent.glob("*.names")
        elif path.is_file():
            files += external_files(path)
    return files


def _weights_beside(cfg: StrPath) -> str:
    stem, _ = os.path.splitext(cfg)  # noqa: PTH122  # Path refuses some names, such as "."
    return f"{stem}.weights"


def is_darknet(model: Model) -> bool:
    """Tell whether a model's weights lie apart from it: a cfg's, or a zoo network's."""
    spec = (_path_of(model) or "").lower()
    return spec.startswith(_ZOO) or spec.endswith(_DARKNET)


def lacks_weights(model: Model) -> bool:
    """Tell whether a model, given alone, has no trained weights: a bare cfg, or most of the zoo."""
    if (spec := _path_of(model) or "").lower().startswith(_ZOO):
        return spec.lower() != f"{_ZOO}shapes"
    return spec.lower().endswith(_DARKNET) and not Path(_weights_beside(spec)).exists()


def model_name(model: Model) -> str:
    """Return the name that a model's bundle takes by default: `yolov4` for `a/yolov4.onnx`."""
    if isinstance(model, ModelProto):
        return proto_name(model)
    spec = model.name if isinstance(model, Graph) else str(_path_of(model))
    if spec.lower().startswith(_ZOO):
        return Path(spec[len(_ZOO) :]).name
    path = Path(spec)
    return path.stem if path.suffix.lower() in (".onnx", ".jedic", ".zip", *_DARKNET) else path.name
