"""What a model looks like from outside: the part of a manifest that no pass changes."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any, Mapping, NamedTuple, Sequence

import msgspec
import numpy as np
import onnx_graphsurgeon as gs
from msgspec.structs import replace

from jedic.apps import Application, Image
from jedic.apps.tasks.embedding import Embedding
from jedic.apps.tasks.registry import configure, open_application, read_task
from jedic.arrays import Array
from jedic.bundle.manifest import Manifest, TensorSpec
from jedic.errors import InputError, JedicError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.evaluate import open_session
from jedic.ir.samples import sample_inputs
from jedic.models.input_shapes import BATCH_AXES
from jedic.passes.batch_axes import with_batch_axes
from jedic.passes.traits import read_traits
from jedic.runtime.batches import rows


class Outline(NamedTuple):
    manifest: Manifest  # without a target or stages
    app: Application


def outline(
    graph: Graph,
    batch: int | None = None,
    app: str | None = None,
    app_options: Mapping[str, Any] | None = None,
    names: StrPath | Sequence[str] | None = None,
) -> Outline:
    (inputs, outputs), batch = edges_of(graph), batch_size(graph, batch)
    outputs = with_batch_axes(graph, inputs, outputs, batch)
    task = configure(
        inputs,
        outputs,
        graph.metadata,
        graph.properties,
        app=app,
        names=names,
        options=app_options,
        traits=read_traits(graph),
        probe=lru_cache(partial(_probe, graph)),
    )
    manifest = Manifest(
        model=graph.name,
        target="",
        batch=batch,
        inputs=inputs,
        outputs=outputs,
        stages=[],
        metadata={**graph.metadata, "application": task},
    )
    return Outline(manifest, open_application(task, inputs, outputs, app=app, scoring=True))


def _probe(graph: Graph) -> dict[str, Array]:
    """Return the outputs for a generated picture, or none if the model does not run here."""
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
    task = graph.metadata.get("application")
    return read_task(task).embedding if task else None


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
    """Return seeded inputs: generated pictures, pre-processed as the application would."""
    inputs = sample_inputs(graph.inputs)
    for index in range(manifest.batch if app.takes_images else 0):
        shape = [1, app.layout.height, app.layout.width, 3]
        pixels = sample_inputs([gs.Variable("pixels", np.uint8, shape)], index)["pixels"][0]
        app.preprocess(Image.of(pixels), rows(manifest, inputs, index, index + 1))
    return inputs
