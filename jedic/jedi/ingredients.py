"""Everything that an instance's bundle is made from, and the name that follows from that."""

from __future__ import annotations

import hashlib
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

from jedic import __version__
from jedic.apps.io.listing import list_files
from jedic.files import sha256
from jedic.ir.wire import read_model
from jedic.jedi.config import Settings
from jedic.jedi.syntax import read_configs
from jedic.models.zoo.catalog import CENTERNET
from jedic.runtime.machine import this_target

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ingredients:
    settings: Settings
    model: Path | str  # a string is a zoo network
    weights: Path | None
    names: Path | None
    input_shapes: dict[str, list[str]]
    calibration: Path | list[Path] | None  # a table, or images
    max_loadables: int | None

    def bundle_path(self) -> Path:
        """Name the bundle for its content, so that a stale one is never found."""
        if "model_dir" not in self.settings.paths:
            raise self.settings.group.missing("model_dir")
        s = self.settings
        choices = (s.stages, s.cut_points, s.ranges, s.batch, s.buffers, s.app, s.image_options)
        others = (self.input_shapes, self.max_loadables, s.target or this_target(), __version__)
        files = [_fingerprint(x) for x in (self.model, self.weights, self.names, self.calibration)]
        key = hashlib.sha256(repr((choices, others, files)).encode()).hexdigest()
        stem = re.sub(r"[^A-Za-z0-9_-]+", "_", s.name)[:40].strip("_-") or "model"
        return s.paths["model_dir"] / f"{stem}-{key[:16]}.jedic"


def find_ingredients(settings: Settings, max_loadables: int | None) -> Ingredients:
    """Find the files that an instance needs. Keys for other kinds of model may be stale."""
    model: Path | str
    if settings.is_onnx:
        model, weights = settings.existing("onnx_file_path"), None
    elif settings.app == "centernet":
        model, weights = f"zoo:{CENTERNET}", settings.optional("bin_path")
    elif (zoo := str(settings.paths.get("cfg_path"))).lower().startswith("zoo:"):
        model, weights = zoo, settings.optional("bin_path")
    else:
        model, weights = settings.existing("cfg_path"), settings.optional("bin_path")
        if weights is None and model.with_suffix(".weights").is_file():
            weights = model.with_suffix(".weights")
        weights = weights or settings.existing("bin_path")
    names = None if settings.app == "classify" else settings.optional("name_path")
    shapes = _input_shapes(settings) if settings.is_onnx else {}
    return Ingredients(
        settings, model, weights, names, shapes, _calibration(settings), max_loadables
    )


def _input_shapes(settings: Settings) -> dict[str, list[str]]:
    """Plans here have one shape, so each input gets its profile's `opt`."""
    if (path := settings.optional("optimization_cfg_path")) is None:
        return {}
    profiles = read_configs(path, "a file of optimization profiles")
    model, _ = read_model(settings.existing("onnx_file_path"))
    names = [entry.name for entry in model.graph.input if entry.name.lower() in profiles]
    return {name: profiles.groups(name.lower())[0].items("opt") for name in names}


def _calibration(settings: Settings) -> Path | list[Path] | None:
    if not settings.uses_int8:
        return None
    if (table := settings.paths.get("calib_table")) and table.exists():
        return table
    if "calib_image_path" not in settings.paths:
        return settings.optional("calib_table")  # a Q/DQ model needs neither
    if table:
        log.info("%s does not exist, so INT8 is calibrated on calib_image_path.", table)
    listing = settings.existing("calib_image_path")
    with settings.group.locating("calib_image_path"):
        return list_files([listing])[: settings.calibration_images]


def _fingerprint(source: Path | str | list[Path] | None) -> Any:
    if isinstance(source, list):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda path: path.is_file() and sha256(path), source))
    if not isinstance(source, Path):
        return source
    if source.is_dir():
        files = sorted([*source.glob("*.bin"), *source.glob("layers/*.bin")])
        return [file.name for file in files], _fingerprint(files)
    return list(_onnx_digests(source)) if source.suffix.lower() == ".onnx" else sha256(source)


def _onnx_digests(path: Path) -> Iterator[str]:
    """Go by what the model holds, as its weights may lie in other files."""
    model, weights = read_model(path)
    yield hashlib.sha256(model.SerializeToString(deterministic=True)).hexdigest()
    for array in weights.values():
        yield hashlib.sha256(array.data).hexdigest()
