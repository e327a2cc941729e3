"""Import ONNX files."""

from __future__ import annotations

import re
from pathlib import Path

import msgspec
import onnx

from jedic.apps.tasks.configuration import Configuration, find_configuration
from jedic.errors import InputError, first_line
from jedic.ir import Graph, stored
from jedic.ir.graph import CONFIGURATION, Origin
from jedic.ir.nodes import is_static
from jedic.ir.wire import own_copy, read_model
from jedic.models.declared import is_fixed
from jedic.models.input_shapes import InputShapes, fix_inputs
from jedic.models.onnx.disputed_windows import settle_windows
from jedic.models.onnx.opset import convert_opset
from jedic.models.onnx.reading import import_graph


def load_onnx(
    source: Path | onnx.ModelProto,
    shapes: InputShapes,
    batch: int | None,
    named: Configuration | None,
) -> Graph:
    """A `named` configuration takes the place of one beside the model's file."""
    path = source if isinstance(source, Path) else None
    model, weights = read_model(source) if isinstance(source, Path) else (own_copy(source), {})
    is_ours = any(entry.key == stored.KEY for entry in model.metadata_props)
    configuration = named or (None if is_ours or path is None else find_configuration(path))
    name = path.name if path else proto_name(model)
    try:
        graph = import_graph(name, model, weights)
        if configuration is not None:
            graph.metadata[CONFIGURATION] = msgspec.to_builtins(configuration)
            shapes = shapes or _trained_shape(graph, configuration)
        batches = None
        # Either numbers the layers, before anything is rewritten. Exporters write a size of 0 for
        # "any", but a stage of ours may be handed an empty tensor.
        if shapes or batch or not (is_ours and all(map(is_static, graph.inputs))):
            batches = fix_inputs(graph, shapes, batch)
        else:
            graph.refresh()
        opset = graph.opsets[""]
        convert_opset(graph)
        has_disputed_windows = settle_windows(graph, opset)
        graph.origin = Origin(path, batches, has_disputed_windows) if path else None
    except InputError as error:
        raise InputError(f"{path or name}: {error.message}", *error.hints) from None
    except (MemoryError, OSError):
        raise
    except Exception as error:  # onnx and GraphSurgeon meet a malformed file with any exception
        raise InputError(
            f"{path or name} is not a valid ONNX model: {first_line(error)}",
            "Export or download it again, and check it with onnx.checker.",
        ) from error
    return graph


def proto_name(model: onnx.ModelProto) -> str:
    """A bundle is named after it, so the graph's own name serves only if it is a plain one."""
    return str(model.graph.name) if re.fullmatch(r"\w[\w.-]{0,99}", model.graph.name) else "model"


def _trained_shape(graph: Graph, configuration: Configuration) -> InputShapes:
    """Give an image whose height and width are open the size that its processor makes."""
    shape = [*(graph.inputs[0].shape or ())] if graph.inputs else []
    if configuration.size is None or len(shape) != 4 or any(map(is_fixed, shape[2:])):
        return {}
    batch, channels = (size if is_fixed(size) else usual for size, usual in zip(shape, (1, 3)))
    return {graph.inputs[0].name: (batch, channels, *configuration.size)}
