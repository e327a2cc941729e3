"""A network's table of INT8 ranges, to and from TensorRT's calibration caches.

Caches that we write hold two kinds of entry that name no tensor, and that TensorRT so ignores:
a mark of the model's weights, and the layers that were kept in FP16.
"""

from __future__ import annotations

import hashlib
import math
import os
import re
from numbers import Real
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np

from jedic.errors import InputError, listed
from jedic.ir import Graph
from jedic.models.darknet.tkdnn_layers import rename_ranges
from jedic.passes.int8.cache import is_cache, read_cache, write_cache
from jedic.passes.int8.scheme import is_weighted
from jedic.targets import Version

_MARK = "jedic-model-"
_FP16_LAYER = "jedic-fp16-layer"


class Table(NamedTuple):
    ranges: Mapping[str, float]
    fp16_layers: Sequence[int] = ()
    origin: str = ""  # in words
    mark: str | None = None


def read_table(calibration: Any, graph: Graph) -> Table | None:
    """Return the table if `calibration` is a cache or a dict of ranges, and None for samples."""
    if isinstance(calibration, Mapping):
        numbers = calibration and all(isinstance(v, Real) for v in calibration.values())
        return _given_table(calibration) if numbers else None
    if not isinstance(calibration, (str, os.PathLike)) or not _is_cache(path := Path(calibration)):
        return None
    entries = read_cache(path)
    ranges = {name: value for name, value in entries.items() if not name.startswith("jedic-")}
    layers = (re.fullmatch(_FP16_LAYER + "([0-9]{1,9})", name) for name in entries)
    return Table(
        rename_ranges(graph, ranges, path),
        [int(match[1]) for match in layers if match],
        f"the calibration cache {path.name}",
        next((name for name in entries if name.startswith(_MARK)), None),
    )


def _given_table(ranges: Mapping[str, float]) -> Table:
    for name, value in ranges.items():
        if not 0 <= value < math.inf:
            raise InputError(
                f"the range of {name!r} cannot be {value}.",
                "Give each tensor's largest magnitude, as a finite number.",
            )
    return Table({name: float(value) for name, value in ranges.items()}, origin="the given table")


def write_table(path: Path, table: Table, tensorrt: Version | None) -> None:
    notes = [table.mark, *(f"{_FP16_LAYER}{layer}" for layer in table.fp16_layers)]
    write_cache(path, {**table.ranges, **dict.fromkeys(filter(None, notes), 1.0)}, tensorrt)


def _is_cache(path: Path) -> bool:
    if path.suffix.lower() in (".cache", ".table"):
        return True
    try:
        return path.is_file() and is_cache(path)
    except InputError:
        return False  # not text: an image, or arrays


def model_mark(graph: Graph) -> str:
    """Return a name for a simplified model's weights. It does not depend on the input size."""
    digest = hashlib.sha256()
    for weights in (node.inputs[1].values for node in graph.find(where=is_weighted)):
        # Signs survive a batch norm being fused or not, up to a flip of the whole channel.
        first = np.sign(weights[0].ravel()[:64])
        digest.update(repr(weights.shape).encode() + (first == first[0]).tobytes())
    return _MARK + digest.hexdigest()[:16]


def check_table_fits(table: Table, graph: Graph) -> None:
    """Refuse another model's table, given the graph as simplified but not yet rewritten."""
    needed = list({node.inputs[0].name: None for node in graph.find(where=is_weighted)})
    missing = [name for name in needed if name not in table.ranges]
    if table.mark not in (None, model_mark(graph)):
        reason = "it was made for other weights"
    elif table.mark is None and missing and len(needed) - len(missing) <= max(len(needed) / 2, 1):
        reason = (
            f"it has no scale for {len(missing)} of the {len(needed)} tensors that need one "
            f"({listed(missing, 3)})"
        )
    else:
        return
    raise InputError(
        f"{table.origin} belongs to another model: {reason}.",
        "Give the cache of this model, or calibrate from images.",
    )
