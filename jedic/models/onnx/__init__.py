"""Import ONNX files."""

from __future__ import annotations

from pathlib import Path

from jedic.errors import InputError, first_line
from jedic.ir import Graph
from jedic.ir.wire import read_model
from jedic.models.input_shapes import Shapes, fix_inputs
from jedic.models.onnx.opset import convert_opset
from jedic.models.onnx.reading import import_graph


def load_onnx(path: Path, shapes: Shapes, batch: int | None) -> Graph:
    model, weights = read_model(path)
    try:
        graph = import_graph(path.name, model, weights)
        fix_inputs(graph, shapes, batch)  # numbers the layers, before anything is rewritten
        convert_opset(graph)
    except InputError as error:
        raise InputError(f"{path}: {error.message}", *error.hints) from None
    except (MemoryError, OSError):
        raise
    except Exception as error:  # onnx and GraphSurgeon meet a malformed file with any exception
        raise InputError(
            f"{path} is not a valid ONNX model: {first_line(error)}",
            "Export or download it again, and check it with onnx.checker.",
        ) from error
    return graph
