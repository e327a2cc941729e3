"""Give a graph its head and tail, and place them."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import onnx_graphsurgeon as gs

from jedic.apps import Application
from jedic.apps.tasks.classify import Classify
from jedic.apps.tasks.detector import Detector
from jedic.apps.tasks.embedding import Embedding
from jedic.apps.tasks.preprocessing import Preprocessing
from jedic.apps.tasks.registry import BUILT_IN, storable
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.names import all_tensors
from jedic.ir.nodes import LAYER, PRECISION, STAGE, is_float, is_op, reads
from jedic.mapping import Assignment
from jedic.options import Options, Recipe
from jedic.passes.embed.columns import Columns
from jedic.passes.embed.pixels import RESIZES, take_pixels
from jedic.passes.embed.tails import Tail, build_tail
from jedic.passes.int8.scheme import MOVES_VALUES
from jedic.passes.outline import Outline, outline
from jedic.passes.partition.placement import (
    Phase,
    as_stages,
    kind_of_stage,
    read_placement,
    write_placement,
)

_OF_LEVELS = ("channels", "scale", "mean", "std")
_OF_RESIZING = ("resize", "crop_base", "interpolation", "pad")
_OF_A_RUN = ("threshold", "nms", "nms_kind", "nms_beta", "max_detections", "coco_ids", "top")


class Added(NamedTuple):
    head: list[gs.Node]
    tail: list[gs.Node]


def embed(
    graph: Graph,
    *,
    frame_size: str | tuple[int, int] | None = None,
    top_k: int | None = None,
    app: str | None = None,
    app_options: Mapping[str, Any] | None = None,
    names: StrPath | Sequence[str] | None = None,
) -> None:
    """Make a graph take BGR bytes and give its few best results. The keywords are `compile`'s."""
    options = Options(frame_size=frame_size, top_k=top_k)
    graph.refresh()
    model = outline(graph, None, app, app_options, names)
    check_embeddable(model, options)
    add_ends(graph, model, options)


def check_embeddable(model: Outline, options: Recipe) -> None:
    app, name = model.app, model.manifest.application_name
    if app.model.embedding is not None:
        raise InputError("this model has been through --embed already.", "Leave --embed out.")
    if not app.takes_images:
        raise InputError(
            "--embed needs to know how pictures become this model's input, and it has no "
            "application.",
            "Name one with --app; features leaves the outputs as they are.",
        )
    if not type(app).preprocess.__module__.startswith("jedic."):
        raise InputError(
            f"--embed cannot follow {name}, which has a preprocess method of its own.",
            "Describe the pre-processing by options instead, or leave --embed out.",
        )
    if options.frame_size and (interpolation := app.options["interpolation"]) not in RESIZES:
        raise InputError(
            f"TensorRT cannot resize with interpolation={interpolation}.",
            "Leave --frame-size out, or add: --app-option interpolation=linear",
        )
    if options.top_k and not (name in BUILT_IN and isinstance(app, (Classify, Detector))):
        raise InputError(f"--top-k means nothing to the application {name}.", "Leave it out.")


def embed_stages(
    graph: Graph, model: Outline, options: Recipe, assignments: Sequence[Assignment]
) -> list[Assignment]:
    """Join the head and tail to the first and last stage. Beside a DLA, they get GPU stages."""
    last, placed = len(assignments) - 1, read_placement(graph, assignments)
    shares_stage = not assignments[last].on_dla
    added = add_ends(graph, model, options, lambda n: shares_stage and n.attrs.get(STAGE) == last)
    kept = {node.name for node in graph.nodes}
    placed = [x._replace(nodes=[node for node in x.nodes if node.name in kept]) for x in placed]
    head, tail = (
        as_stages(stage, [Phase("gpu" if stage.on_dla else kind_of_stage(stage), nodes)])[0]
        for stage, nodes in zip((assignments[0], assignments[last]), added)
    )
    return write_placement([head._replace(added=True), *placed, tail._replace(added=True)])


def add_ends(
    graph: Graph,
    model: Outline,
    options: Recipe,
    may_move: Callable[[gs.Node], bool] = lambda node: True,
) -> Added:
    """Leave the task, with its embedding, in the metadata. The tail takes in what `may_move`."""
    manifest, app = model
    tail = None
    tail_nodes: list[gs.Node] = []
    if manifest.application_name in BUILT_IN:  # any other has a postprocess that needs the outputs
        tail, tail_nodes = _add_tail(graph, app, options.top_k, may_move)
    head_nodes = take_pixels(graph, app.preprocessor, options.frame_size)
    graph.refresh()

    fixed = [*_OF_LEVELS, *(_OF_RESIZING if options.frame_size else ())]
    if tail is not None:
        fixed += [x for x in app.options if x not in (*Preprocessing.__struct_fields__, *_OF_A_RUN)]
    embedding = Embedding(
        inputs=manifest.inputs,
        outputs=manifest.outputs,
        frame_size=options.frame_size,
        has_tail=tail is not None,
        top_k=tail.top_k if tail else 0,
        fixed=fixed,
    )
    task = storable({**manifest.metadata["application"], "embedding": embedding})
    if isinstance(app, Classify) and tail is not None:
        task["options"]["top"] = min(app.options["top"], tail.top_k)
    graph.metadata["application"] = task
    return Added(head_nodes, tail_nodes)


def _add_tail(
    graph: Graph, app: Application, top_k: int | None, may_move: Callable[[gs.Node], bool]
) -> tuple[Tail | None, list[gs.Node]]:
    last = len(graph.layers) - 1
    with graph.append() as new:
        columns = Columns(new, lambda node: LAYER not in node.attrs or may_move(node))
        if (tail := build_tail(columns, graph, app, top_k)) is None:
            return None, []
    for node in new.nodes:
        node.attrs[LAYER] = last
    if tail.top_k:
        compute_in_fp32(new.nodes)
    name_outputs(graph, tail.outputs)
    return tail, [node for node in new.nodes if node.outputs]  # pruning has taken the others'


def name_outputs(graph: Graph, outputs: Mapping[str, gs.Tensor]) -> None:
    """Make these the graph's only outputs, under these names."""
    graph.gs.outputs = list(outputs.values())
    graph.prune()
    taken = {tensor.name for tensor in all_tensors(graph.gs) if not graph.is_output(tensor)}
    for name, tensor in outputs.items():
        if name in taken:
            raise InputError(
                f"the tail needs the name {name!r}, which a tensor has.", "Rename that."
            )
        tensor.name = name


def compute_in_fp32(nodes: Sequence[gs.Node]) -> None:
    """FP16 steps by half a pixel above 512. What only selects from the network may stay narrow."""
    wide: set[str] = set()
    for node in nodes:
        selects = is_op(node, *MOVES_VALUES, "GatherElements", "ReduceMax")
        is_constant = isinstance(node.inputs[0], gs.Constant)  # anchors, which must not be rounded
        if is_constant or not selects or any(is_float(t) and t.name in wide for t in reads(node)):
            wide.update(tensor.name for tensor in node.outputs)
            node.attrs[PRECISION] = "fp32"
