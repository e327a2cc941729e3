"""What a model looks like from outside: the part of a manifest that no pass changes."""

from __future__ import annotations

import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, Optional

import msgspec
import numpy as np
import onnx_graphsurgeon as gs
from msgspec.structs import replace

from jedic.apps import Application, Image
from jedic.apps.tasks.class_names import exported_names
from jedic.apps.tasks.configuration import Configuration
from jedic.apps.tasks.embedded import Embedding
from jedic.apps.tasks.evidence import Signature
from jedic.apps.tasks.registry import EMPTY_REQUEST, TaskRequest, choose_task, open_application
from jedic.apps.tasks.settling import NOT_DESCRIBED, Preprocess
from jedic.apps.tasks.storing import embedding_in, task_of, with_task
from jedic.apps.tasks.task import Task, unknown_preprocessing
from jedic.arrays import Array
from jedic.bundle.manifest import TASK, Manifest, TensorSpec
from jedic.errors import InputError, JedicError
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.ir.graph import CONFIGURATION
from jedic.ir.nodes import is_static
from jedic.ir.seeded_inputs import sample_inputs
from jedic.models.input_shapes import BATCH_AXES
from jedic.options import Recipe
from jedic.passes.batch_axes import with_batch_axes
from jedic.passes.traits import read_evidence
from jedic.runtime.batches import pad_batch, rows
from jedic.runtime.frames import ImageShape


class Outline(NamedTuple):
    manifest: Manifest  # without a target or stages
    app: Application  # set up for scoring

    @property
    def task(self) -> Task:
        """As it is stored."""
        return task_of(self.manifest)


def request_in(recipe: Recipe) -> TaskRequest:
    return TaskRequest(recipe.app, recipe.preprocess, recipe.app_options, recipe.names)


def outline(
    graph: Graph, batch: int | None = None, request: TaskRequest = EMPTY_REQUEST
) -> Outline:
    _put_the_image_first(graph)
    (inputs, outputs), batch = edges_of(graph), batch_size(graph, batch)
    outputs = with_batch_axes(graph, inputs, outputs, batch)
    manifest = Manifest(
        model=graph.name,
        target="",
        batch=batch,
        inputs=inputs,
        outputs=outputs,
        stages=[],
        metadata={key: value for key, value in graph.metadata.items() if key != CONFIGURATION},
    )
    if graph.metadata.get(TASK):  # it comes from a bundle, or from convert --embed
        task = open_application(manifest, request).task
    else:
        found = msgspec.convert(graph.metadata.get(CONFIGURATION), Optional[Configuration])
        probe = lru_cache(partial(_probe, graph))
        names = graph.metadata.get("class_names") or exported_names(
            graph.properties.get("names", "")
        )
        task = choose_task(
            Signature(inputs, outputs, read_evidence(graph), found, probe), names, request
        )
    manifest.metadata = with_task(manifest.metadata, task)
    app = open_application(manifest, TaskRequest(request.app), scoring=True)
    return Outline(manifest, app)


def _put_the_image_first(graph: Graph) -> None:
    """Paddle lists its inputs by name, so that the image's size may come before the image."""
    images = [t for t in graph.inputs if is_static(t) and ImageShape.of(tuple(t.shape))]
    if len(images) == 1 and graph.inputs[0].name in ("im_shape", "scale_factor"):
        graph.gs.inputs = sorted(graph.inputs, key=lambda tensor: tensor is not images[0])


def _probe(graph: Graph) -> dict[str, Array]:
    """Return the outputs for a generated image, or none if the model does not run here."""
    try:
        session = open_session(graph.nodes, graph.inputs, graph.outputs, graph.opsets)
        return session.run(sample_inputs(graph.inputs))
    except JedicError:
        return {}


def edges_of(graph: Graph) -> tuple[list[TensorSpec], list[TensorSpec]]:
    """Return the inputs and outputs that a bundle of the graph shows."""
    axes, embedding = graph.metadata.get(BATCH_AXES, {}), embedding_of(graph)
    inputs = [replace(tensor_spec(t), batch_axis=axes.get(t.name, 0)) for t in graph.inputs]
    inner = embedding.inner_tensors if embedding else ()
    return inputs, [tensor_spec(tensor) for tensor in graph.outputs if tensor.name not in inner]


def embedding_of(graph: Graph) -> Embedding | None:
    return embedding_in(graph.metadata)


def tensor_spec(tensor: gs.Tensor) -> TensorSpec:
    shape = tensor.shape and [size if isinstance(size, int) else None for size in tensor.shape]
    known = tensor.dtype is not None and tensor.type == "tensor_type"
    dtype = np.dtype(tensor.dtype).name if known and not isinstance(tensor.dtype, int) else None
    try:
        return msgspec.convert({"name": tensor.name, "dtype": dtype, "shape": shape}, TensorSpec)
    except msgspec.ValidationError:
        raise InputError(
            f"{tensor.name!r} is not a tensor of numbers of a known type, so it cannot enter or "
            "leave a stage.",
            "Cut elsewhere, or take it out of the model's inputs and outputs.",
        ) from None


def batch_size(graph: Graph, given: int | None) -> int:
    """Return the first dimension, if the user, an image or the outputs show it to be a batch."""
    if given is not None:
        return int(given)
    for name, axis in graph.metadata.get(BATCH_AXES, {}).items():
        if any(tensor.name == name for tensor in graph.inputs):
            return int(graph.tensor(name).shape[axis])
    shapes = [tensor.shape for tensor in graph.inputs if len(tensor.shape) >= 2]
    if not any(len(shape) >= 4 for shape in shapes):
        shapes += [t.shape for t in graph.outputs if t.shape and t.shape[0] is not None and shapes]
    firsts = {shape[0] for shape in shapes}
    return int(firsts.pop()) if len(firsts) == 1 else 1


def sample_frame(graph: Graph, manifest: Manifest, app: Application) -> dict[str, Array]:
    """Return seeded inputs: generated images, pre-processed as the application would."""
    inputs = sample_inputs(graph.inputs)
    for index in range(manifest.batch if app.takes_images else 0):
        shape = [1, app.layout.height, app.layout.width, 3]
        pixels = sample_inputs([gs.Variable("pixels", np.uint8, shape)], index)["pixels"][0]
        app.preprocess(Image.of(pixels), rows(manifest, inputs, index, index + 1))
    return inputs


def require_images(app: Application, what: str) -> None:
    """Refuse to go on unless it is known how the images of `what` become the model's input."""
    if app.takes_images:
        app.task.require_settled()
    elif app.model.layout is None or len(app.model.inputs) > 1:
        raise InputError(
            f"{what} holds images, but this model's input is not one image.",
            "Give it .npy or .npz files of ready inputs.",
        )
    else:
        raise unknown_preprocessing(NOT_DESCRIBED)


def prepared(graph: Graph, image: Any, preprocess: Preprocess) -> dict[str, Array]:
    """Return a graph's inputs for a file or pixels. The image fills the whole batch."""
    is_file = isinstance(image, (str, os.PathLike))
    image = image if is_file or isinstance(image, Image) else Image.of(image)
    (graph := graph.copy()).refresh()
    manifest, app = outline(graph, None, TaskRequest(preprocess=preprocess))
    require_images(app, "the input")
    inputs = {t.name: np.zeros(t.static_shape or (), t.dtype) for t in manifest.inputs}
    app.preprocess(app.read(Path(image)) if is_file else image, rows(manifest, inputs, 0, 1))
    pad_batch(manifest, inputs, 1)
    return inputs
