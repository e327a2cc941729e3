"""Get a graph of our own for what the user named."""

from __future__ import annotations

from jedic import limits
from jedic.compiler.options import Options
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.mapping import whole_number
from jedic.models import load_model
from jedic.models.input_shapes import fix_inputs, parse_shapes


def source_graph(model: StrPath | Graph, options: Options, *, shapes_only: bool = False) -> Graph:
    if not isinstance(model, Graph):
        shape, batch = options.input_shape, options.batch
        return load_model(
            model, options.weights, shape, batch, options.classes, shapes_only=shapes_only
        )
    if options.weights is not None or options.classes is not None:
        raise InputError(
            "a graph already has its weights and classes.", "Give them to jedic.load instead."
        )
    graph = model.copy()
    graph.refresh()  # the user may have edited it through GraphSurgeon
    batch = (
        None if options.batch is None else whole_number("--batch", options.batch, 1, limits.BATCH)
    )
    if batch is not None or options.input_shape is not None:
        fix_inputs(graph, parse_shapes(options.input_shape), batch)
    return graph
