"""Give a bundle's stages the only edges that Triton can carry: linear, and never a scalar.

Its TensorRT back end hands on fewer bytes of a padded format than the next stage demands. Its
configs cannot state a scalar, and that back end takes no plan whose shape is not the config's.
"""

from __future__ import annotations

import copy
import logging
import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterator, Sequence

import msgspec

from jedic import autobuild
from jedic.bundle.draft import Draft
from jedic.bundle.manifest import Manifest, Stage, TensorSpec
from jedic.bundle.reader import Bundle
from jedic.errors import InputError, JedicError, listed
from jedic.files import StrPath, link_or_copy

_log = logging.getLogger(__name__)


@contextmanager
def with_plain_edges(bundle: Bundle, **build_options: Any) -> Iterator[Bundle]:
    """Yield the bundle if its edges are plain already, and else a passing copy whose are."""
    stages = bundle.manifest.stages
    outdated = [
        plan
        for stage in stages
        for plan in stage.plans.values()
        if plan.backend == "tensorrt"
        if _has_scalars(stage) or any(x.format != "LINEAR" for x in plan.layouts.values())
    ]
    if not outdated and not any(map(_has_scalars, stages)):
        yield bundle
        return
    bundle.require_graphs("fitting its plans to Triton")
    if outdated:
        require_plugins(bundle.manifest, build_options.get("plugins", ()))
    with tempfile.TemporaryDirectory(prefix="jedic-") as scratch:
        plain = _copy_without_scalars(bundle, Path(scratch, "bundle"))
        if outdated:
            _log.info(
                "building plans with the linear I/O that Triton needs; the bundle is unchanged."
            )
            try:
                plain = autobuild.build(plain, linear=True, **build_options)
            except JedicError as error:
                raise JedicError(
                    f"Triton needs plans with linear I/O and no scalars, but {error.message}",
                    "Export on the board, with the full install. Without scalars, it is enough to "
                    f"have run there: jedic build --linear {shlex.quote(str(bundle.path))}",
                ) from None
        yield plain


def require_plugins(manifest: Manifest, given: Sequence[StrPath]) -> None:
    plans = (plan for stage in manifest.stages for plan in stage.plans.values())
    if (names := {name for plan in plans for name in plan.plugins}) and not given:
        raise InputError(
            f"the export needs the plans built again, and they use {listed(sorted(names))}.",
            "Give each library with --plugin.",
        )


def _has_scalars(stage: Stage) -> bool:
    return any(tensor.shape == () for tensor in (*stage.inputs, *stage.outputs))


def _copy_without_scalars(bundle: Bundle, place: Path) -> Bundle:
    manifest = copy.deepcopy(bundle.manifest)
    manifest.self_test = None  # its tensors have the old shapes
    stages = filter(_has_scalars, manifest.stages)
    graphs = tuple(file for stage in stages for file in (stage.onnx, stage.reference) if file)
    manifest.inputs, manifest.outputs = _as_vectors(manifest.inputs), _as_vectors(manifest.outputs)
    for stage in manifest.stages:
        stage.inputs, stage.outputs = _as_vectors(stage.inputs), _as_vectors(stage.outputs)
    with Draft(place) as draft:
        for file in bundle.files:
            if file in graphs:
                _save_without_scalars(bundle.file(file), draft.file(file))
            elif not file.startswith(graphs):  # their external data is written anew
                link_or_copy(bundle.file(file), draft.file(file))
        return draft.commit(manifest)


def _as_vectors(tensors: list[TensorSpec]) -> list[TensorSpec]:
    return [msgspec.structs.replace(t, shape=(1,)) if t.shape == () else t for t in tensors]


def _save_without_scalars(source: Path, destination: Path) -> None:
    """Make each scalar input and output a vector of one value, under the same name."""
    from jedic.models import load  # nothing else in an export needs onnx

    graph = load(source)
    for scalar in (tensor for tensor in graph.inputs if tensor.shape == []):
        scalar.shape = [1]
        with graph.insert_after(scalar) as new:
            new.op("Squeeze", scalar, [0])
    for scalar in (tensor for tensor in graph.outputs if tensor.shape == []):
        with graph.append() as new:
            vector = new.op("Unsqueeze", scalar, [0])
        graph.swap_output(scalar, vector)
    graph.refresh()
    graph.save(destination)
