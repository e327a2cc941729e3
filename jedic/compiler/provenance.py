"""Record what a bundle was made from."""

from __future__ import annotations

import hashlib
import platform
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from jedic import __version__
from jedic.apps.tasks.names import read_names
from jedic.apps.tasks.registry import BUILT_IN
from jedic.bundle.report import Provenance
from jedic.compiler.compilation import Compilation
from jedic.compiler.recipe_files import plain_values
from jedic.files import StrPath, sha256
from jedic.ir import Graph
from jedic.ir.digests import content_digest
from jedic.models import model_files
from jedic.options import Recipe, keywords_of

_LIBRARIES = ("numpy", "onnx", "onnxruntime", "cv2")


def model_sha256(model: StrPath | Graph, weights: StrPath | None, graph: Graph) -> str:
    """Return the hash of the one file, or of the hashes of several, or of a graph without any."""
    unread = {".names", ".weights"} if str(model).lower().endswith(".onnx") else {".names"}
    files = {*map(Path, model_files(model, weights))}
    hashes = sorted(sha256(x) for x in files if x.is_file() and x.suffix not in unread)
    if len(hashes) > 1:
        return hashlib.sha256("".join(hashes).encode()).hexdigest()
    return hashes[0] if hashes else content_digest(graph)


def provenance(c: Compilation, model_hash: str, recipe_hash: str) -> Provenance:
    versions = {name: import_module(name).__version__ for name in _LIBRARIES}
    return Provenance(
        model_sha256=model_hash,
        calibration_sha256=c.calibration.sha256 if c.calibration else None,
        recipe_sha256=recipe_hash,
        options=plain_values(replace(c.options, output=None, dump_passes=None)),
        versions={"jedic": __version__, "python": platform.python_version(), **versions},
    )


def settled_recipe(c: Compilation, model: StrPath | Graph) -> Recipe:
    """Return the recipe with all that was decided or found spelt out, and no file to depend on.

    A graph was given its shapes as it was loaded, so the recipe must give them to its file.
    """
    recipe, (manifest, _) = c.recipe, c.outline
    shapes = {tensor.name: tensor.static_shape or () for tensor in manifest.inputs}
    is_batched = all(x[1:] and all(x) and x[0] == manifest.batch for x in shapes.values())
    named = shapes if len(shapes) > 1 else next(iter(shapes.values()), None)
    name, task = manifest.application_name, manifest.metadata["application"]
    given = {key.strip().lower().replace("-", "_") for key in recipe.app_options or ()}
    asked = [key for key in (task["options"] if task else ()) if key.lower() in given]
    return replace(
        recipe,
        **keywords_of(c.mapping),
        target=str(c.target),
        batch=manifest.batch if is_batched else recipe.batch,
        input_shape=named if is_batched and isinstance(model, Graph) else recipe.input_shape,
        app=recipe.app or (name if name in BUILT_IN else None),
        app_options={key: task["options"][key] for key in asked} or None,
        names=None if recipe.names is None else read_names(recipe.names),
    )
