"""What a model looks like from outside: the part of a manifest that no pass changes."""

from __future__ import annotations

import numpy as np
import onnx_graphsurgeon as gs

from jedic import limits
from jedic.apps import Application, Image, configure
from jedic.compiler.options import Options
from jedic.compiler.stages import tensor_spec
from jedic.ir import Graph
from jedic.ir.nodes import Array
from jedic.ir.samples import sample_inputs
from jedic.mapping import whole_number
from jedic.runtime.batches import rows
from jedic.runtime.manifest import Manifest
from jedic.targets import Target


def outline(graph: Graph, target: Target, options: Options) -> Manifest:
    """Return a manifest that lacks only its stages."""
    inputs = [tensor_spec(tensor) for tensor in graph.inputs]
    outputs = [tensor_spec(tensor) for tensor in graph.outputs]
    application = configure(
        inputs,
        outputs,
        graph.metadata,
        graph.properties,
        app=options.app,
        names=options.names,
        options=options.app_options,
    )
    manifest = Manifest(
        model=graph.name,
        target=str(target),
        backend=options.backend,
        batch=batch_size(graph, options),
        inputs=inputs,
        outputs=outputs,
        stages=[],
        metadata={**graph.metadata, "application": application},
    )
    if options.buffers is not None:
        manifest.buffers = whole_number("--buffers", options.buffers, 1, limits.BUFFERS)
    if options.workspace is not None:
        manifest.workspace = whole_number("--workspace", options.workspace, 1, limits.WORKSPACE_MIB)
    return manifest


def batch_size(graph: Graph, options: Options) -> int:
    """Return the first dimension, if the user, an image or the outputs show it to be a batch."""
    if options.batch is not None:
        return int(options.batch)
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
