"""Ranges that come from a calibration cache, and the check that they belong to this model."""

from __future__ import annotations

import hashlib
import os
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from jedic.errors import InputError, listed
from jedic.ir import Graph
from jedic.passes.int8.cache import is_cache, read_cache
from jedic.passes.int8.scheme import is_weighted

# Caches that we write name their model in an entry that is no tensor, and which TensorRT ignores.
_MARK = "jedic-model-"


def given_ranges(calibration: Any) -> dict[str, float] | None:
    """Return the ranges if `calibration` is a cache or a table of them, and None for samples."""
    if isinstance(calibration, Mapping):
        is_table = calibration and all(isinstance(v, (int, float)) for v in calibration.values())
        return dict(calibration) if is_table else None
    if not isinstance(calibration, (str, os.PathLike)):
        return None
    path = Path(calibration)
    if path.suffix.lower() in (".cache", ".table"):
        return read_cache(path)
    if not path.is_file():
        return None
    try:
        found = is_cache(path)
    except InputError:
        return None  # not text: an image, or arrays
    return read_cache(path) if found else None


def model_mark(graph: Graph) -> str:
    """Return a name for a simplified model's weights. It does not depend on the input size."""
    digest = hashlib.sha256()
    for weights in (node.inputs[1].values for node in graph.find(where=is_weighted)):
        # Signs survive a batch norm being fused or not, up to a flip of the whole channel.
        first = np.sign(weights[0].ravel()[:64])
        digest.update(repr(weights.shape).encode() + (first == first[0]).tobytes())
    return _MARK + digest.hexdigest()[:16]


def check_ranges_fit(graph: Graph, mark: str, ranges: Mapping[str, float], source: object) -> None:
    """Refuse ranges of another model, given the graph as simplified but not yet rewritten."""
    needed = list({node.inputs[0].name: None for node in graph.find(where=is_weighted)})
    missing = [name for name in needed if name not in ranges]
    if any(name.startswith(_MARK) and name != mark for name in ranges):
        reason = "it was made for other weights"
    elif 2 * len(missing) > len(needed) or (missing and len(needed) - len(missing) <= 1):
        reason = (
            f"it has no scale for {len(missing)} of the {len(needed)} tensors that need one "
            f"({listed(missing, 3)})"
        )
    else:
        return
    raise InputError(
        f"the calibration cache {source} belongs to another model: {reason}.",
        "Give the cache of this model, or calibrate from images.",
    )
