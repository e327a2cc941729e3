"""Read what Hugging Face and timm write beside a model: its pre-processing, task and classes."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional, Tuple, TypeVar, Union

import msgspec
import numpy as np
from msgspec.structs import replace
from typing_extensions import Annotated

from jedic.apps.tasks.app_options import typed
from jedic.apps.tasks.class_names import labels_in
from jedic.apps.tasks.preprocessing import CLIP, IMAGENET, INCEPTION, UNIT, Preprocessing
from jedic.errors import InputError
from jedic.runtime.frames import ImageShape
from jedic.text import read_text

_PROCESSOR_FILE, _MODEL_FILE = "preprocessor_config.json", "config.json"
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic")  # by Pillow's numbers
_APPLICATIONS = {  # by how the class of the network ends
    "ForImageClassification": "classify",
    "ForImageClassificationWithTeacher": "classify",
    "ForSemanticSegmentation": "segment",
    "ForDepthEstimation": "depth",
    "ForObjectDetection": "detr",
}
_WITH_NO_OBJECT = ("detr", "table-transformer", "yolos")  # the other detectors have sigmoids

_CROPS = {"do_center_crop": True, "crop_size": 224}
_FLIPS = {"do_center_crop": True, "do_flip_channel_order": True}
# What each processor does where its file is silent, and the networks whose files may not name it.
_PROCESSORS: dict[str, tuple[Mapping[str, Any], dict[str, Any], str]] = {
    "ViT": (INCEPTION, {}, "vit swin swinv2 swiftformer vit_mae vit_msn"),
    "DeiT": (INCEPTION, {"resample": 3, "size": 256, **_CROPS}, "deit"),
    "Beit": (INCEPTION, {"resample": 3}, "beit data2vec-vision"),
    "Siglip": (INCEPTION, {"resample": 3}, "siglip"),
    "Bit": (CLIP, {"resample": 3, "size": 224, **_CROPS}, "bit dinov2 focalnet hiera"),
    "CLIP": (CLIP, {"resample": 3, "size": 224, **_CROPS}, "clip"),
    "ConvNext": (INCEPTION, {"resample": 3, "size": 384}, "convnext convnextv2 cvt regnet resnet"),
    "MobileNetV1": (INCEPTION, {"size": 256, **_CROPS}, "mobilenet_v1"),
    "MobileNetV2": (INCEPTION, {"size": 256, **_CROPS}, "mobilenet_v2"),
    "MobileViT": (UNIT, {"resample": 3, **_FLIPS}, "mobilevit mobilevitv2"),
    "EfficientNet": (INCEPTION, {"resample": 3, "include_top": True}, "efficientnet"),
    "PoolFormer": (IMAGENET, {"resample": 3, "size": 224, "crop_pct": 0.9, **_CROPS}, "poolformer"),
    "Levit": (IMAGENET, {"resample": 3, "size": 224, "crop_pct": 0.875, **_CROPS}, "levit"),
    "Segformer": (IMAGENET, {}, "segformer upernet"),
    "DPT": (INCEPTION, {"resample": 3}, "dpt depth_anything"),
    "GLPN": (UNIT, {}, "glpn"),
    "Detr": (IMAGENET, {}, "detr table-transformer"),
    "ConditionalDetr": (IMAGENET, {}, "conditional_detr"),
    "DeformableDetr": (IMAGENET, {}, "deformable_detr"),
    "Yolos": (IMAGENET, {}, "yolos"),
    "RTDetr": (IMAGENET, {"do_normalize": False}, "rt_detr rt_detr_v2 d_fine"),
}
_SQUARE_BEFORE_CROPPING = ("Beit", "DeiT", "EfficientNet")  # a bare size is both sides to them
_CONVNEXT_STRETCHES_FROM = 384
_HARMLESS = (
    "do_convert_annotations", "do_convert_rgb", "do_reduce_labels",
    "do_flip_channels", "do_resize_and_center_crop",  # older names of what is done by default
)  # fmt: skip

T = TypeVar("T")
ImageSize = Union[int, List[int], Dict[str, Optional[int]], None]
PerChannel = Union[float, List[float]]
Fraction = Annotated[float, msgspec.Meta(ge=0.1, le=2)]


class Configuration(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    file: str  # that the pre-processing is from
    preprocessing: Dict[str, Any] = {}
    problem: str = ""  # why there is none
    size: Optional[Tuple[int, int]] = None  # the height and width that it gives
    kept: float = 1.0  # the share of a side that a crop keeps
    kept_in_tests: Optional[Tuple[int, float]] = None  # timm's, for inputs of another side
    application: str = ""
    has_sigmoids: bool = False
    classes: int = 0
    names: List[str] = []

    def preprocessing_for(self, layout: ImageShape) -> dict[str, Any]:
        """Return the options for an input of this size, or none if they cannot follow the file."""
        if not self.preprocessing.get("resize", "").endswith("crop"):
            return self.preprocessing
        if layout.height != layout.width:
            return {}
        side, kept = self.kept_in_tests or (0, 0)
        is_test = layout.height == side and self.size != (side, side)
        base = math.floor(layout.height / (kept if is_test else self.kept) + 1e-6)
        return {**self.preprocessing, "crop_base": base}

    def why_not(self) -> str:
        return f"{self.file} {self.problem or 'crops a square, and the input is none'}"


class _Network(msgspec.Struct):
    """Hugging Face's config.json."""

    architectures: Optional[List[str]] = None
    model_type: str = ""
    problem_type: Optional[str] = None


class _Processor(msgspec.Struct):
    do_resize: Optional[bool] = True
    size: ImageSize = None
    resample: int = 2
    do_center_crop: Optional[bool] = None
    crop_size: ImageSize = None
    crop_pct: Optional[Fraction] = None
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    rescale_offset: bool = False
    do_normalize: bool = True
    image_mean: Optional[PerChannel] = None
    image_std: Optional[PerChannel] = None
    include_top: bool = False
    do_flip_channel_order: bool = False
    do_pad: bool = False
    pad_size: ImageSize = None


class _Timm(msgspec.Struct):
    input_size: Tuple[int, int, int]
    mean: PerChannel
    std: PerChannel
    interpolation: str = "bicubic"
    crop_pct: Fraction = 0.875
    crop_mode: str = "center"
    test_input_size: Optional[Tuple[int, int, int]] = None
    test_crop_pct: Optional[Fraction] = None
    num_classes: int = 1000


class _Unsupported(Exception):
    """The file is sound, but asks for something that no option does."""


def find_configuration(model: Path) -> Configuration | None:
    """Look beside the model. A repository keeps its exports one folder down, in onnx/."""
    folder = model.absolute().parent
    for each in (folder, folder.parent)[: 1 + (folder.name == "onnx")]:
        if found := _read_folder(each, each / _PROCESSOR_FILE):
            return found
    return None


def read_configuration(path: Path) -> Configuration:
    """Read the file or folder that the user named."""
    if path.is_dir():
        found = _read_folder(path, path / _PROCESSOR_FILE)
    elif _describes_a_network(document := _read_json(path)):
        found = _from_documents(path, document, path.with_name(_PROCESSOR_FILE))
    else:
        found = _read_folder(path.parent, path, is_named=True)
    if found is None or not found.preprocessing:
        raise InputError(
            f"{path}: {found.why_not() if found else 'there is no configuration in it'}.",
            "Give resize, scale, mean and std with --app-option instead.",
        )
    return found


def _read_folder(folder: Path, processor: Path, *, is_named: bool = False) -> Configuration | None:
    """Any program may have a config.json, so only one that looks like a network's must be sound."""
    path, network = folder / _MODEL_FILE, {}
    marks = b"architecture|model_type|id2label|pretrained_cfg"
    if path.is_file() and re.search(marks, path.read_bytes().replace(b"\0", b"")):
        network = _read_json(path)
    if not _describes_a_network(network):
        network = {}
    if is_named and _timm_part(network):
        network = {}  # whose own pre-processing would win
    return _from_documents(path, network, processor) if network or processor.is_file() else None


def _describes_a_network(document: Mapping[str, Any]) -> bool:
    return bool(_timm_part(document) or {"architectures", "id2label"} & document.keys())


def _timm_part(document: Mapping[str, Any]) -> Any:
    is_flat = {"architecture", "mean", "input_size"} <= document.keys()  # before timm 0.8
    return document if is_flat else document.get("pretrained_cfg")


def _from_documents(path: Path, network: Mapping[str, Any], processor: Path) -> Configuration:
    names = labels_in(network)
    found = Configuration(file=processor.name, classes=len(names))
    if not all(re.fullmatch("LABEL_[0-9]+", name) for name in names):  # Hugging Face's for none
        found = replace(found, names=names)
    part = _timm_part(network)
    try:
        if part:
            timm = _convert(path, part, _Timm)
            classes = _convert(path, network.get("num_classes", timm.num_classes), int)
            application = "classify" if classes else ""  # a model without a head gives features
            found = replace(found, file=path.name, classes=classes, application=application)
            found = _of_timm(found, timm)
        else:
            found = _with_task(found, kinds := _convert(path, network, _Network))
            if not processor.is_file():
                return replace(found, problem=f"is not beside {path.name}")
            found = _of_processor(found, processor, kinds.model_type)
    except _Unsupported as error:
        return replace(found, problem=f"asks for {error}, which no option does")
    try:
        typed(Preprocessing(), found.preprocessing)
    except InputError as error:
        raise _damaged(path.with_name(found.file), error.message) from None
    return found


def _with_task(found: Configuration, network: _Network) -> Configuration:
    name = "".join(network.architectures or [])
    application = next((x for ending, x in _APPLICATIONS.items() if name.endswith(ending)), "")
    has_sigmoids = network.problem_type == "multi_label_classification"
    if application == "detr":
        has_sigmoids = network.model_type not in _WITH_NO_OBJECT
        application = "rtdetr" if network.model_type in _PROCESSORS["RTDetr"][2].split() else "detr"
    return replace(found, application=application, has_sigmoids=has_sigmoids)


def _of_timm(found: Configuration, timm: _Timm) -> Configuration:
    if timm.crop_mode not in ("center", "squash") or timm.interpolation not in _FILTERS:
        raise _Unsupported(f"crop_mode {timm.crop_mode} with {timm.interpolation} interpolation")
    is_whole = timm.crop_mode == "squash" and timm.crop_pct == 1
    resize = "stretch" if is_whole else "crop" if timm.crop_mode == "center" else "stretch-crop"
    options = {"resize": resize, "crop_rounding": "even", **_like_pillow(timm.interpolation)}
    test = timm.test_input_size
    return replace(
        found,
        preprocessing={**options, **UNIT, "mean": timm.mean, "std": timm.std},
        size=timm.input_size[1:],
        kept=timm.crop_pct,
        kept_in_tests=test and (test[1], timm.test_crop_pct or timm.crop_pct),
    )


def _of_processor(found: Configuration, path: Path, model_type: str) -> Configuration:
    given = {key: value for key, value in _read_json(path).items() if value is not None}
    named = given.get("image_processor_type") or given.get("feature_extractor_type") or ""
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(named))
    kind = kind or next((x for x, row in _PROCESSORS.items() if model_type in row[2].split()), "")
    kind = kind or "ConvNext" * ("crop_pct" in given and "crop_size" not in given)
    normalization, usual, _ = _PROCESSORS.get(kind, ({}, {}, ""))
    usual = {
        "image_mean": normalization.get("mean"),
        "image_std": normalization.get("std"),
        **usual,
    }
    if kind == "MobileViT":  # its files may say so, but it never does
        given["do_normalize"] = False
    processor = _convert(path, {**usual, **given}, _Processor)

    steps = {key for key, value in given.items() if key.startswith("do_") and value}
    steps -= {*_Processor.__struct_fields__, *_HARMLESS}
    if processor.do_pad and (processor.pad_size or not _is_a_detrs(kind)):
        steps.add("do_pad")  # which a DETR's does only to fill a batch
    if steps:
        raise _Unsupported(", ".join(sorted(steps)))
    if processor.resample not in range(len(_FILTERS)):
        raise _Unsupported(f"resample {processor.resample}")
    if None in (processor.image_mean, processor.image_std) and (
        processor.do_normalize or processor.include_top
    ):
        return replace(found, problem="gives no image_mean and image_std")
    if kind not in _PROCESSORS and processor.crop_size and processor.do_center_crop is None:
        return replace(found, problem="gives a crop_size, but no do_center_crop")
    resize, size, kept = _geometry(processor, kind)
    options = {
        "resize": resize,
        **_like_pillow(_FILTERS[processor.resample]),
        **_normalization(processor),
    }
    return replace(found, preprocessing=options, size=size, kept=kept)


def _geometry(processor: _Processor, kind: str) -> tuple[str, tuple[int, int] | None, float]:
    """Where a processor keeps each image's shape, the image fills the model's fixed one."""
    size, crop = _sides(processor.size), _sides(processor.crop_size)
    has_one_side = isinstance(processor.size, int) and kind not in _SQUARE_BEFORE_CROPPING
    shortest = processor.size.get("shortest_edge") if isinstance(processor.size, dict) else None
    shortest = size[0] if size and has_one_side else shortest
    if kind == "ConvNext" and shortest:
        resize = "crop" if shortest < _CONVNEXT_STRETCHES_FROM else "stretch"
        return resize, (shortest, shortest), processor.crop_pct or 0.875
    if not (processor.do_center_crop and crop):
        return "stretch", None if _is_a_detrs(kind) and has_one_side else size, 1.0
    if not processor.do_resize or not (shortest or (size and size[0] == size[1])):
        raise _Unsupported("a crop without one size before it")
    before = shortest or (size or crop)[0]
    if kind in ("Levit", "PoolFormer"):
        before = int(before / (processor.crop_pct or 1))
    if before < min(crop):
        raise _Unsupported("a crop that is larger than the image")
    is_whole = not shortest and size == crop
    return "stretch" if is_whole else "crop" if shortest else "stretch-crop", crop, crop[0] / before


def _is_a_detrs(kind: str) -> bool:
    return kind.endswith(("Detr", "Yolos"))


def _sides(size: ImageSize) -> tuple[int, int] | None:
    if isinstance(size, dict):
        size = [size.get("height") or 0, size.get("width") or 0]
    sides = [size, size] if isinstance(size, int) else size or []
    return (sides[0], sides[1]) if len(sides) == 2 and min(sides) > 0 else None


def _normalization(processor: _Processor) -> dict[str, Any]:
    """EfficientNet's processor may subtract 1 first, and divide once more at the end."""
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    again = processor.image_std if processor.include_top else 1
    return {
        "channels": "bgr" if processor.do_flip_channel_order else "rgb",
        "scale": processor.rescale_factor if processor.do_rescale else 1,
        "mean": np.add(np.array(mean), float(processor.rescale_offset)).tolist(),
        "std": np.multiply(np.array(std), np.array(again)).tolist(),
    }


def _like_pillow(name: str) -> dict[str, Any]:
    return {"interpolation": f"pillow-{name}", "decode": "full"}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path, "a model's configuration"))
    except (ValueError, RecursionError) as error:
        raise _damaged(path, f"it is not JSON ({error})") from None
    return _convert(path, document, Dict[str, Any])


def _convert(path: Path, document: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(document, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _damaged(path, str(error)) from None


def _damaged(path: Path, how: str) -> InputError:
    return InputError(
        f"cannot read {path}: {how.rstrip('.')}.",
        "Download or save it again. If it is not this model's, move it away.",
    )
