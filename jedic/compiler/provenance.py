"""Record what a bundle was made from."""

from __future__ import annotations

import hashlib
import platform
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import msgspec

from jedic import __version__
from jedic.apps.tasks.class_names import read_names
from jedic.apps.tasks.settling import is_file
from jedic.bundle.report import Provenance
from jedic.compiler.compilation import Compilation
from jedic.compiler.recipe_files import plain_values
from jedic.files import StrPath, sha256
from jedic.ir import Graph
from jedic.ir.digests import content_digest
from jedic.ir.graph import CONFIGURATION
from jedic.models import Model, model_files
from jedic.options import Recipe, keywords_of
from jedic.passes.outline import request_in

_LIBRARIES = ("numpy", "onnx", "onnxruntime", "cv2")
_OF_A_FILE = "activation", "sigmoid"  # the one option of a decoder that a configuration can give


def model_sha256(model: Model, weights: StrPath | None, graph: Graph) -> str:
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


def settled_recipe(c: Compilation, model: Model) -> Recipe:
    """Return the recipe with all that was decided or found spelt out, and no file to depend on.

    A graph was given its shapes as it was loaded, and a configuration may have given them too.
    """
    recipe, (manifest, _) = c.recipe, c.outline
    shapes = {tensor.name: tensor.static_shape or () for tensor in manifest.inputs}
    is_batched = all(x[1:] and all(x) and x[0] == manifest.batch for x in shapes.values())
    named = shapes if len(shapes) > 1 else next(iter(shapes.values()), None)
    task, request = c.outline.task, request_in(recipe)
    asked = {key: value for key, value in task.options.items() if key.lower() in request.keys}
    preprocess, names = recipe.preprocess, recipe.names
    is_configured = CONFIGURATION in c.graph.metadata or is_file(preprocess)
    if is_configured and task.is_settled and task.preprocessing is not None:
        names = list(task.names) if is_file(preprocess) and not names and task.names else names
        preprocess = msgspec.to_builtins(task.preprocessing)
        asked.update({key: x for key, x in task.options.items() if (key, x) == _OF_A_FILE})
    was_shaped = isinstance(model, Graph) or is_configured
    return replace(
        recipe,
        **keywords_of(c.mapping),
        target=str(c.target),
        batch=manifest.batch if is_batched else recipe.batch,
        input_shape=named if is_batched and was_shaped else recipe.input_shape,
        app=recipe.app or (task.name if task.is_built_in else None),
        preprocess=preprocess,
        app_options=msgspec.to_builtins(asked) or None,
        names=None if names is None else read_names(names),
    )
