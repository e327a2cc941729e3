"""Compile a file's instances, or find their bundles in `model_dir`."""

from __future__ import annotations

import logging
from collections import Counter
from pathlib import Path
from typing import Any, Sequence

from jedic.apps.tasks.class_names import read_names
from jedic.apps.tasks.families import FAMILIES
from jedic.autobuild import ensure_built
from jedic.bundle.reader import Bundle
from jedic.compiler.compiling import compile
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.jedi.applications import THRESHOLD
from jedic.jedi.config import Settings
from jedic.jedi.ingredients import Ingredients, find_ingredients
from jedic.jedi.numbering import Numbering
from jedic.mapping import Assignment, Mapping
from jedic.models import load
from jedic.models.darknet.cfg import read_cfg
from jedic.options import keywords_of
from jedic.progress import Progress
from jedic.runtime.dla_ledger import LIMIT

log = logging.getLogger(__name__)

_NMS = 0.45  # JEDI's, for a cfg without beta_nms


def compile_instances(instances: Sequence[Settings], progress: Progress) -> list[Bundle]:
    # Every missing file is reported before the first long build.
    found = [find_ingredients(*pair) for pair in zip(instances, share_loadables(instances))]
    paths = [ingredients.bundle_path() for ingredients in found]
    return [_cached(path, progress) or _compile(r, path, progress) for r, path in zip(found, paths)]


def share_loadables(instances: Sequence[Settings]) -> list[int | None]:
    """Divide each DLA core's limit among the instances that use it. None is no need to."""
    cores = [
        {device for stage in each.stages if stage.on_dla for device in stage.devices}
        for each in instances
    ]
    users = Counter(core for used in cores for core in used)
    for core, count in users.items():
        if count > LIMIT:
            raise instances[0].group.fault(
                "devices",
                f"and dla_cores put {count} instances on {core}, which holds {LIMIT} loadables.",
                "Move some to the other core or the GPU.",
            )
    rivals = [max((users[core] for core in used), default=1) for used in cores]
    return [LIMIT // count if count > 1 else None for count in rivals]


def _cached(path: Path, progress: Progress) -> Bundle | None:
    try:
        bundle = Bundle(path)
        bundle.check()
    except InputError:  # missing or damaged
        return None
    log.info("%s is up to date.", path)
    return ensure_built(bundle, progress=progress)


def _compile(ingredients: Ingredients, path: Path, progress: Progress) -> Bundle:
    settings = ingredients.settings
    names = None if ingredients.names is None else read_names(ingredients.names)
    in_zoo = isinstance(ingredients.model, str)
    graph = load(
        ingredients.model,
        weights=ingredients.weights,
        input_shape=ingredients.input_shapes,
        batch=settings.batch,
        classes=len(names) if names and in_zoo else None,
    )
    if (
        ingredients.calibration is None
        and not graph.find("DequantizeLinear")
        and settings.uses_int8
    ):
        raise settings.group.fault(
            "data_type",
            "asks for INT8, which needs to know the range of each tensor.",
            "Add calib_table, or a list of images as calib_image_path.",
        )
    numbering = Numbering(settings, graph)
    mapping = numbering.mapping()
    log.info("compiling %s as --split %s into %s.", settings.name, mapping, path)
    streams = [_streams(stage, ingredients.max_loadables or LIMIT) for stage in mapping.stages]
    return compile(
        graph,
        output=path,
        target=settings.target,
        **{**keywords_of(mapping), "streams": streams},
        buffers=settings.buffers,
        max_loadables=ingredients.max_loadables,
        calibration=ingredients.calibration,
        timing_cache=settings.paths.get("timing_cache_path"),
        app=settings.app,
        app_options={**settings.image_options, **_detection_options(ingredients, graph)},
        names=ingredients.names if names and _names_apply(ingredients, graph, len(names)) else None,
        progress=progress,
        **_ranges(settings, numbering, mapping),
    )


def _streams(stage: Assignment, loadables: int) -> int:
    """Each stream on a DLA core counts against its loadables."""
    return min(stage.streams, loadables * len(stage.devices)) if stage.on_dla else stage.streams


def _detection_options(ingredients: Ingredients, graph: Graph) -> dict[str, Any]:
    if FAMILIES[ingredients.settings.app].application.kind != "detection":
        return {}
    heads = graph.metadata.get("darknet", {}).get("heads")
    if ingredients.settings.app != "yolo" or not heads:
        return {"threshold": THRESHOLD}
    # JEDI takes the first head's beta_nms for the overlap at which a box is dropped.
    nms = _NMS if heads[0]["nms_kind"] == "default" else heads[0]["beta_nms"]
    if isinstance(ingredients.model, Path) and not ingredients.settings.is_onnx:
        nms = read_cfg(ingredients.model)[1 + heads[0]["layer"]].number("beta_nms", _NMS)
    return {"threshold": THRESHOLD, "nms": nms}


def _names_apply(ingredients: Ingredients, graph: Graph, count: int) -> bool:
    """JEDI never reads the names for a [region], so its files may hold another network's."""
    for head in graph.metadata.get("darknet", {}).get("heads", ()):
        if head["type"] == "region" and head["classes"] != count:
            log.warning(
                "%s has %d names for %d classes, and is not used.",
                ingredients.names, count, head["classes"],
            )  # fmt: skip
            return False
    return True


def _ranges(settings: Settings, numbering: Numbering, mapping: Mapping) -> dict[str, Any]:
    """As in JEDI, a range only ever raises a layer's precision, or takes it off the DLA."""
    ends = [numbering.layer_at(cut) for cut in mapping.cuts]

    def layers(key: str, applies: Sequence[bool]) -> list[int]:
        found = numbering.layers_in(settings.ranges[key] if any(applies) else [])
        return [layer for layer in found if applies[sum(end < layer for end in ends)]]

    half = layers("fp16_ranges", [stage.precision == "int8" for stage in mapping.stages])
    full = layers("fp32_ranges", [stage.precision != "fp32" for stage in mapping.stages])
    moved = layers("gpu_ranges", [stage.on_dla for stage in mapping.stages])
    return {
        "layer_precision": {**dict.fromkeys(half, "fp16"), **dict.fromkeys(full, "fp32")},
        "pin": dict.fromkeys(moved, "gpu"),
    }
