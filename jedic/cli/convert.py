from pathlib import Path
from typing import Any

from typer import Option
from typing_extensions import Annotated

from jedic.cli import flags, output


@flags.taking(
    "weights", "input_shape", "batch", "classes", "embed", "frame_size", "top_k", "app",
    "preprocess", "app_options", "names",
)  # fmt: skip
def command(
    model: flags.ModelArgument,
    path: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The file to write.")],
    **given: Any,
) -> None:
    """Save a model as simplified ONNX that keeps its layer numbers."""
    from jedic.compiler.compiling import convert
    from jedic.ir.to_onnx import opset_for
    from jedic.report.bundle_summary import SEEDED
    from jedic.wording import size

    graph = convert(model, path, **given)
    opset = opset_for(graph.nodes, graph.opsets)
    output.say(
        f"Wrote {path}: {len(graph.layers)} layers, opset {opset}, {size(path.stat().st_size)}."
    )
    if graph.metadata.get("seeded_weights"):
        output.say(SEEDED)
