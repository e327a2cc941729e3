"""Files and the zoo, as graphs."""

from __future__ import annotations

import os
import shlex
from contextlib import suppress
from pathlib import Path

from jedic import limits
from jedic.apps.tasks.configuration import Configuration
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.wire import external_files
from jedic.limits import whole_number
from jedic.models.input_shapes import ShapeOption, only_shape, parse_shapes
from jedic.text import require_file

_ZOO = "zoo:"
_DARKNET = (".cfg", ".txt")
_OTHER_FORMATS = (
    ".caffemodel", ".ckpt", ".engine", ".h5", ".keras", ".plan", ".pt", ".pth", ".safetensors",
    ".tflite", ".trt",
)  # fmt: skip


def load(
    model: StrPath,
    *,
    weights: StrPath | None = None,
    input_shape: ShapeOption = None,
    batch: int | None = None,
    classes: int | None = None,
) -> Graph:
    """Load `x.onnx`, `x.cfg` (with `x.weights`, unless `weights` is given) or `zoo:NAME`.

    `input_shape` is a shape such as "1x3x416x416" or (1, 3, 416, 416), or a dict of them by input
    name. `classes` applies to zoo networks.
    """
    return load_model(model, weights, input_shape, batch, classes, shapes_only=False)


def load_model(
    model: StrPath,
    weights: StrPath | None,
    input_shape: ShapeOption,
    batch: int | None,
    classes: int | None,
    *,
    shapes_only: bool,
    configuration: Configuration | None = None,
) -> Graph:
    """Like `load`. With `shapes_only`, a darknet or zoo network needs no weights."""
    spec, shapes = os.fspath(model), parse_shapes(input_shape)
    weights_path = None if weights is None else Path(weights)
    if batch is not None:
        batch = whole_number("--batch", batch, 1, limits.BATCH)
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
    from jedic.models.onnx import load_onnx

    return load_onnx(path, shapes, batch, configuration)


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


def model_files(model: StrPath | Graph, weights: StrPath | None) -> list[StrPath]:
    """Return the files that a model may be read from."""
    if isinstance(model, Graph):
        return []
    path, weights = Path(model), Path(weights or _weights_beside(model))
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


def lacks_weights(model: StrPath | Graph) -> bool:
    """Tell whether a model, given alone, has no trained weights: a bare cfg, or most of the zoo."""
    if isinstance(model, Graph):
        return False
    if (spec := os.fspath(model).lower()).startswith(_ZOO):
        return spec != f"{_ZOO}shapes"
    return spec.endswith(_DARKNET) and not Path(_weights_beside(model)).exists()


def model_name(model: StrPath | Graph) -> str:
    """Return the name that a model's bundle takes by default: `yolov4` for `a/yolov4.onnx`."""
    spec = model.name if isinstance(model, Graph) else os.fspath(model)
    if spec.lower().startswith(_ZOO):
        return Path(spec[len(_ZOO) :]).name
    path = Path(spec)
    return path.stem if path.suffix.lower() in (".onnx", *_DARKNET) else path.name
