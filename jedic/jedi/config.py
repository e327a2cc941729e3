"""What a JEDI configuration file asks for. Reading one opens none of the files that it names."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Sequence, TypeVar, cast

from jedic import limits
from jedic.errors import InputError
from jedic.jedi.applications import choose_application, detector_options, image_options
from jedic.jedi.syntax import Group, read_configs
from jedic.mapping import DEFAULT_STREAMS, Assignment, Cut, Precision, parse_cut
from jedic.targets import find_target

log = logging.getLogger(__name__)

T = TypeVar("T")

_LARGE = 10**9
_RANGES = ("fp16_ranges", "fp32_ranges", "gpu_ranges")
_PATHS = (
    "annotation_path", "bin_path", "calib_image_path", "calib_table", "cfg_path", "image_path",
    "label_path", "model_dir", "name_path", "onnx_file_path", "optimization_cfg_path",
    "timing_cache_path",
)  # fmt: skip
_OBSOLETE = "JEDI no longer reads it either."
_WITHOUT_COUNTERPART = {
    "calib_image_label_path": _OBSOLETE,
    "dla_calib_table": _OBSOLETE,
    "image_label_path": _OBSOLETE,
    "quantized_onnx_file_path": "All stages come from one model; onnx_file_path may be a Q/DQ one.",
    "save_layer_info": "See a bundle's layers with: jedic inspect BUNDLE --all",
}


@dataclass(frozen=True)
class Settings:
    """One of a file's instances."""

    group: Group  # knows each key's line
    name: str
    is_onnx: bool
    paths: dict[str, Path]  # by key
    target: str | None

    stages: list[Assignment]
    cut_points: list[int | Cut]  # JEDI's numbers or our own cuts; the last may be left out
    ranges: dict[str, list[range]]  # by key, in JEDI's numbers
    batch: int
    calibration_images: int | None

    app: str
    image_options: dict[str, Any]
    detector_options: dict[str, Any]

    first_image: int
    images: int | None  # 0 is without end; None is each image once
    buffers: int | None
    pre_workers: int | None
    post_workers: int | None

    @property
    def uses_int8(self) -> bool:
        return any(stage.precision == "int8" for stage in self.stages)

    def existing(self, key: str) -> Path:
        """Return a path that is needed now."""
        if key not in self.paths:
            raise self.group.missing(key)
        if not (path := self.paths[key]).exists():
            raise self.group.fault(
                key,
                f"names {path}, which does not exist.",
                "" if path.is_absolute() else "As in JEDI, paths start from the working folder.",
                "Correct that line.",
            )
        return path

    def optional(self, key: str) -> Path | None:
        return self.existing(key) if key in self.paths else None


def read_config(path: Path) -> list[Settings]:
    configs = read_configs(path, "a JEDI configuration file")
    groups = configs.groups("instances")
    count = configs.number("instance_num", 1, _LARGE) or len(groups)
    if count > len(groups):
        raise configs.fault(
            "instance_num", f"is {count}, but instances holds {len(groups)}.", "Correct that line."
        )
    instances = [_read_instance(group) for group in groups[:count]]
    for group in (configs, *groups[:count]):
        for key, near in group.unread().items():
            if group.settings[key].value not in ("", False):
                hint = _WITHOUT_COUNTERPART.get(key, near)
                message = (
                    f"{group.where(key)}: {key} has no counterpart here and is ignored. {hint}"
                )
                log.warning("%s", message.rstrip())
    return instances


def _read_instance(group: Group) -> Settings:
    paths = {key: path for key in _PATHS if (path := group.path(key))}
    app = choose_application(group)
    needs_onnx = app not in ("yolo", "centernet") and "onnx_file_path" in paths
    kinds = ("TkdnnModel", "OnnxModel")
    if target := group.text("target"):
        with group.locating("target"):
            find_target(target)
    stages = _read_stages(group)
    batch = group.number("batch", 1, limits.BATCH) or 1
    samples = group.number("sample_size", 0, _LARGE)
    pre_workers = group.number("pre_thread_num", 1, limits.WORKERS)
    helpers = group.number("batch_thread_num", 1, limits.WORKERS) or 1
    group.text("opencv_parallel_num")  # it turns OpenCV's threads off, as every run here does
    return Settings(
        group=group,
        name=group.text("network_name") or "model",
        is_onnx=group.word("model_type", kinds[needs_onnx], kinds) == "OnnxModel",
        paths=paths,
        target=target or None,
        stages=stages,
        cut_points=_read_cut_points(group, len(stages)),
        ranges={key: _read_ranges(group, key) for key in _RANGES},
        batch=batch,
        calibration_images=group.number("calib_images_num", 0, _LARGE) or None,
        app=app,
        image_options=image_options(group, app),
        detector_options=detector_options(group),
        first_image=batch * (group.number("offset", 0, _LARGE) or 0),
        images=samples and batch * samples,
        buffers=_read_buffers(group, stages),
        pre_workers=pre_workers and min(pre_workers * helpers, limits.WORKERS),
        post_workers=group.number("post_thread_num", 1, limits.WORKERS),
    )


def _read_stages(group: Group) -> list[Assignment]:
    if not (devices := group.words("devices", ("GPU", "DLA"))):
        raise group.missing("devices")
    count = group.number("device_num", 1, limits.STAGES) or min(len(devices), limits.STAGES)
    if len(devices) < count:
        raise _too_few(group, "devices", count)
    types = [word.lower() for word in group.words("data_type", ("FP32", "FP16", "INT8"))] or [
        "fp16"
    ]

    def each(key: str, lowest: int, highest: int, default: T) -> Sequence[int | T]:
        return [*group.numbers(key, lowest, highest, count), *[default] * count]

    stages = []
    for device, precision, core, streams, aux_streams, sram, graph in zip(
        devices[:count],
        types + types[:1] * count,
        each("dla_cores", 0, _LARGE, 0),
        each("streams", 1, limits.STREAMS, DEFAULT_STREAMS),
        each("aux_streams", 0, limits.STREAMS, None),
        each("dla_sram_sizes", 0, _LARGE, None),
        each("cuda_graphs", 0, 1, 1),
    ):
        cores = ("gpu",) if device == "GPU" else ("dla0", "dla1") if core >= 2 else (f"dla{core}",)
        if device == "DLA" and precision == "fp32":
            log.info("%s: the DLA has no FP32; as in JEDI, it runs FP16.", group.where("data_type"))
            precision = "fp16"
        stage = Assignment(
            cores,
            precision=cast(Precision, precision),
            streams=streams,
            aux_streams=aux_streams,
            dla_sram=sram if device == "DLA" else None,
            cuda_graph=bool(graph),
        )
        stages.append(stage)
    return stages


def _read_cut_points(group: Group, stages: int) -> list[int | Cut]:
    points: list[int | Cut] = []
    for item in group.items("cut_points")[:stages]:
        if re.fullmatch("[0-9]{1,18}", item):
            points.append(int(item))
        elif item.lower().startswith(("layer", "tensor:")):
            with group.locating("cut_points"):
                points.append(parse_cut(item))
        else:
            raise group.fault(
                "cut_points", f"cannot hold {item[:40]!r}.", "Give whole numbers, joined by commas."
            )
    if len(points) < stages - 1:
        raise _too_few(group, "cut_points", stages)
    numbers = [point for point in points if isinstance(point, int)]
    if numbers != sorted(set(numbers)):
        raise group.fault("cut_points", "must rise.", "Each is the last layer of its stage.")
    return points


def _too_few(group: Group, key: str, stages: int) -> InputError:
    return group.fault(
        key,
        f"has {len(group.items(key))} item(s), but there are {stages} stages.",
        "Give one for each stage, or lower device_num.",
    )


def _read_ranges(group: Group, key: str) -> list[range]:
    ranges = []
    for item in group.items(key):
        ends = re.fullmatch(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?", item)
        if not ends or not (span := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise group.fault(key, f"cannot hold {item[:40]!r}.", 'Write it like: "0-3,17"')
        ranges.append(span)
    return ranges


def _read_buffers(group: Group, stages: Sequence[Assignment]) -> int | None:
    """JEDI has that many slots between each two stages; here it is the batches in flight in all.

    So a small number is raised until as many streams can be busy as in JEDI.
    """
    if (slots := group.number("buffer_num", 1, _LARGE)) is None:
        return None
    busy = sum(min(stage.streams, slots) for stage in stages)
    return min(max(slots, busy + 2), limits.BUFFERS)
