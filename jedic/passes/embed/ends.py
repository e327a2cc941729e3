"""Give a graph its head and tail, and place them."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import onnx_graphsurgeon as gs
from msgspec.structs import replace

from jedic.apps import Application
from jedic.apps.tasks.embedded import Embedding
from jedic.apps.tasks.graph_form import Tail
from jedic.apps.tasks.preprocessing import NORMALIZATION, Preprocessing
from jedic.apps.tasks.settling import Preprocess
from jedic.apps.tasks.storing import read_task, with_task
from jedic.errors import InputError
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.graph import require_graph
from jedic.ir.names import all_tensors
from jedic.ir.nodes import LAYER, PRECISION, STAGE, is_float, is_op, reads
from jedic.mapping import Assignment, Precision
from jedic.options import Options, Recipe
from jedic.passes.embed.head import INTERPOLATIONS, take_frames, take_pixels
from jedic.passes.embed.tails import TailBuilder
from jedic.passes.int8.scheme import MOVES_VALUES
from jedic.passes.outline import Outline, edges_of, embedding_of, outline, request_in
from jedic.passes.partition.placement import (
    Phase,
    Placed,
    as_stages,
    kind_of_stage,
    read_placement,
    write_placement,
)

_OF_COLOUR = ("channels", *NORMALIZATION)
_OF_RESIZING = ("resize", "crop_base", "crop_rounding", "interpolation", "pad")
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
    preprocess: Preprocess = None,
    app_options: Mapping[str, Any] | None = None,
    names: StrPath | Sequence[str] | None = None,
) -> None:
    """Make a graph take BGR bytes and give its few best results. The keywords are `compile`'s."""
    of_task: Any = {
        "app": app,
        "preprocess": preprocess,
        "app_options": app_options,
        "names": names,
    }
    options = Options(frame_size=frame_size, top_k=top_k, **of_task)
    require_graph(graph)
    graph.refresh()
    model = outline(graph, None, request_in(options))
    check_embeddable(model, options)
    # A file shows only the tail's outputs. The model's own stay inside it, for `compile` to find.
    add_ends(graph, model, options, lambda node: top_k is not None)
    shown = {tensor.name for tensor in edges_of(graph)[1]}
    graph.gs.outputs = [tensor for tensor in graph.outputs if tensor.name in shown]
    graph.prune()


def keep_inner_tensors(graph: Graph) -> None:
    """Make outputs of the tensors that an embedded model's runtime needs, so no pass drops them."""
    if (embedding := embedding_of(graph)) is None:
        return
    known = {tensor.name for tensor in all_tensors(graph.gs)}
    spare = [name for name in embedding.spare if name in known]  # the tail may not read them all
    resized = embedding.resized if embedding.resized in known else None
    embedding = replace(embedding, spare=spare, resized=resized)
    task = replace(read_task(graph.metadata), embedding=embedding)
    graph.metadata = with_task(graph.metadata, task)
    for tensor in map(graph.tensor, embedding.inner_tensors):
        if not graph.is_output(tensor):
            graph.add_output(tensor)


def separate_resizing(graph: Graph, assignments: Sequence[Assignment]) -> list[Assignment]:
    """Give the resizing of --frame-size a stage of its own, which other images can skip."""
    if (embedding := embedding_of(graph)) is None or embedding.resized is None:
        return list(assignments)
    own = {node.name for node in graph.extract(graph.inputs[:1], [embedding.resized]).nodes}
    placed, first = read_placement(graph, assignments), assignments[0]
    nodes = [node for stage in placed for node in stage.nodes if node.name in own]
    precision: Precision = "fp32" if first.on_cpu or first.precision == "fp32" else "fp16"
    resizing = Assignment(("cpu" if first.on_cpu else "gpu",), precision=precision, streams=1)
    rest = (x._replace(nodes=[node for node in x.nodes if node.name not in own]) for x in placed)
    return write_placement([Placed(resizing, nodes), *rest])


def check_embeddable(model: Outline, options: Recipe) -> None:
    app, name = model.app, model.app.task.name
    if app.task.embedding is not None:
        raise InputError("this model has been through --embed already.", "Leave --embed out.")
    if not app.takes_images:
        raise InputError(
            "--embed needs to know how images become this model's input, and it has no "
            "application.",
            "Name one with --app, or give --preprocess to leave the outputs as they are.",
        )
    app.task.require_settled()
    if app.has_own_preprocess():
        raise InputError(
            f"--embed cannot follow {name}, which has a preprocess method of its own.",
            "Describe the pre-processing by options instead, or leave --embed out.",
        )
    if options.frame_size and (interpolation := app.options["interpolation"]) not in INTERPOLATIONS:
        raise InputError(
            f"TensorRT cannot resize with interpolation={interpolation}.",
            "Leave --frame-size out, or add: --app-option interpolation=linear",
        )
    if options.top_k and not (app.task.is_built_in and app.kind in ("classification", "detection")):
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
    (manifest, app), task = model, model.task
    tail, tail_nodes, spare = _add_tail(graph, app, options.top_k, may_move)
    head_nodes, resized = take_pixels(graph, app.preprocessor), None
    if options.frame_size:
        resizing = take_frames(graph, app.preprocessor, options.frame_size)
        head_nodes, resized = resizing + head_nodes, resizing[-1].outputs[0]
        graph.add_output(resized)
    graph.refresh()

    fixed = [*_OF_COLOUR, *(_OF_RESIZING if options.frame_size else ())]
    if tail is not None:
        fixed += [x for x in app.options if x not in (*Preprocessing.__struct_fields__, *_OF_A_RUN)]
    embedding = Embedding(
        inputs=manifest.inputs,
        outputs=manifest.outputs,
        frame_size=options.frame_size,
        has_tail=tail is not None,
        top_k=tail.top_k if tail else 0,
        fixed=fixed,
        spare=[tensor.name for tensor in spare],
        resized=resized and resized.name,
    )
    decoder = replace(task.decoder, **tail.options) if tail else task.decoder
    graph.metadata = with_task(graph.metadata, replace(task, decoder=decoder, embedding=embedding))
    return Added(head_nodes, tail_nodes)


def _add_tail(
    graph: Graph, app: Application, top_k: int | None, may_move: Callable[[gs.Node], bool]
) -> tuple[Tail | None, list[gs.Node], list[gs.Tensor]]:
    """Return it, its nodes, and those of the model's outputs that are kept for the host."""
    last = len(graph.layers) - 1
    with graph.append() as new:
        builder = TailBuilder(graph, new, lambda node: LAYER not in node.attrs or may_move(node))
        # A user's class has a postprocess that needs the model's own outputs.
        if not app.task.is_built_in or (tail := app.tail(builder, top_k)) is None:
            return None, [], []
    for node in new.nodes:
        node.attrs[LAYER] = last
    if tail.top_k:
        _compute_in_fp32(new.nodes)
    outputs = {**tail.outputs, **{x: graph.tensor(x) for x in app.model.evidence.unread}}
    spare = [tensor for tensor in graph.outputs if outputs.get(tensor.name) is not tensor]
    spare *= tail.loses_detail and top_k is None  # a limit that the user has not asked for
    name_outputs(graph, outputs, spare)
    return tail, [node for node in new.nodes if node.outputs], spare  # pruning has taken the others


def name_outputs(
    graph: Graph, outputs: Mapping[str, gs.Tensor], kept: Sequence[gs.Tensor] = ()
) -> None:
    """Make these the graph's outputs, under these names, with only those `kept` after them."""
    graph.gs.outputs = [*outputs.values(), *kept]
    graph.prune()
    taken = {t.name for t in all_tensors(graph.gs)} - {t.name for t in outputs.values()}
    for name, tensor in outputs.items():
        if name in taken:
            raise InputError(
                f"the tail needs the name {name!r}, which a tensor has.", "Rename that."
            )
        tensor.name = name


def _compute_in_fp32(nodes: Sequence[gs.Node]) -> None:
    """FP16 steps by half a pixel above 512. What only selects from the network may stay narrow."""
    wide: set[str] = set()
    for node in nodes:
        selects = is_op(node, *MOVES_VALUES, "GatherElements", "ReduceMax")
        is_constant = isinstance(node.inputs[0], gs.Constant)  # anchors, which must not be rounded
        if is_constant or not selects or any(is_float(t) and t.name in wide for t in reads(node)):
            wide.update(tensor.name for tensor in node.outputs)
            node.attrs[PRECISION] = "fp32"
