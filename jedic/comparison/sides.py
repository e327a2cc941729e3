"""Open the two sides of a comparison so that they take the same inputs in the same way."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Mapping, NamedTuple, Sequence

import numpy as np
import onnx_graphsurgeon as gs
from msgspec.structs import replace

from jedic.apps.tasks.registry import TaskRequest, open_application
from jedic.apps.tasks.settling import named_file
from jedic.apps.tasks.storing import task_of, with_task
from jedic.apps.tasks.task import Task
from jedic.arrays import Array
from jedic.bundle.manifest import TASK, Manifest, TensorSpec
from jedic.bundle.reader import Bundle, is_bundle, open_whole
from jedic.errors import InputError
from jedic.ir import Graph
from jedic.ir.nodes import STAGE, is_op, layer_of, writes
from jedic.models import Model, is_darknet, load_model, model_name
from jedic.models.calibration_cache import FACTORS
from jedic.models.joined_stages import join_stages
from jedic.options import Options
from jedic.passes.int8.channels import channel_axis, channel_count
from jedic.passes.int8.dequantizing import is_quantized, simplified_copy
from jedic.passes.int8.layer_weights import along
from jedic.passes.int8.range_table import RangeTable, read_table, weight_sizes
from jedic.passes.int8.scheme import int8_device, int8_rules
from jedic.passes.outline import outline, request_in, require_images
from jedic.runtime.batches import pad_batch, rows


class SampleBatch(NamedTuple):
    inputs: dict[str, Array]
    contexts: list[Any]  # of each frame that it holds


class Side:
    """A model or a bundle, and its application.

    `graph` is what a run on the CPU computes. `unrounded` is the same without a bundle's Q/DQ.
    Both start after any resizing that --frame-size added, as images of other sizes do.
    """

    def __init__(self, name: str, source: Graph | Bundle, request: TaskRequest) -> None:
        self.name, self.source = name, source
        self.bundle = source if isinstance(source, Bundle) else None
        self.int8 = RangeTable({})
        if isinstance(source, Graph):
            self.graph = self.unrounded = source
            self.manifest, self.app = outline(source, None, request)
            return
        self.manifest = manifest = source.manifest
        self.app = open_application(manifest, request, scoring=True)
        self.graph = self.unrounded = _after_resizing(
            join_stages(source, quantized=False), manifest
        )
        if manifest.calibration_cache is not None:
            self.graph = _after_resizing(join_stages(source, quantized=True), manifest)
            cache = source.file(manifest.calibration_cache)
            self.int8 = read_table(cache, self.graph) or self.int8

    @cached_property
    def tensors(self) -> dict[str, gs.Variable]:
        """Those that the unrounded graph computes, by name."""
        return {tensor.name: tensor for node in self.unrounded.nodes for tensor in writes(node)}

    @cached_property
    def rounded(self) -> dict[str, str]:
        """By a tensor's name, that of its values as INT8 hands them to the next layer."""
        quantizers = (
            (node.inputs[0], node.outputs[0]) for node in self.graph.find("QuantizeLinear")
        )
        return {
            tensor.name: reader.outputs[0].name
            for tensor, whole in quantizers
            for reader in whole.outputs
            if is_op(reader, "DequantizeLinear")
        }

    def handed_over(self, name: str) -> str:
        """Return the tensor that stands for a stage's output, which a plan may write as INT8."""
        plans = (plan for stage in self.manifest.stages for plan in stage.plans.values())
        is_int8 = any(name in plan.layouts and plan.layouts[name].scale for plan in plans)
        return self.rounded.get(name, name) if is_int8 else name

    @cached_property
    def simplified(self) -> Graph:
        """As the first passes leave it. They merge nodes, and drop those that nothing needs."""
        return simplified_copy(self.graph) if self.bundle is None else self.unrounded

    @cached_property
    def _before_rounding(self) -> dict[str, str]:
        return {after: before for before, after in self.rounded.items()}

    @cached_property
    def is_quantized(self) -> bool:
        """Whether it holds quantizers of its own, which a bundle's INT8 stages do not."""
        return is_quantized(self.unrounded)

    @property
    def outputs(self) -> list[TensorSpec]:
        """The model's own. Those of --embed are ranked, so that rounding moves their rows."""
        embedding = self.app.task.embedding
        if embedding is None or not embedding.has_tail:
            return self.manifest.outputs
        return [tensor for tensor in embedding.outputs if tensor.name in self.tensors]

    def int8_rules(self, node: gs.Node) -> str | None:
        """Return whose rules quantize a node's stage, if it is a bundle's and INT8."""
        if self.bundle is None or layer_of(node) is None:
            return None
        return int8_rules(self.manifest.stages[node.attrs[STAGE]].assignment)

    @property
    def int8_layers(self) -> set[int]:
        nodes = self.unrounded.find(where=lambda node: bool(int8_device(node, self.int8_rules)))
        return {layer_of(node) or 0 for node in nodes}

    def source_weights(self) -> Mapping[str, float]:
        """Return the marks of a model's weights, or of those that an INT8 bundle was made from."""
        return weight_sizes(self.simplified) if self.bundle is None else self.int8.sizes

    def factors(self, name: str) -> Array | None:
        """Return what equalization has multiplied a tensor's channels by, if by anything."""
        tables = self.int8.factors, self.manifest.metadata.get(FACTORS, {})
        key = self._before_rounding.get(name, name) if self.is_quantized else name
        if not (found := [table[key] for table in tables if key in table]):
            return None
        tensor = self.tensors[name]
        if any(len(factors) != channel_count(tensor) for factors in found):
            return None
        return along(np.prod(found, 0, np.float32), channel_axis(tensor), len(tensor.shape))

    def unscaled(self, name: str, values: Array) -> Array:
        return values if (factors := self.factors(name)) is None else values / factors

    def batches(self, contents: Sequence[Any]) -> list[SampleBatch]:
        """Prepare files, images, or arrays in the order of the inputs."""
        manifest, batches = self.manifest, []
        for start in range(0, len(contents), manifest.batch):
            entries = manifest.entries(resized=True)
            batch = SampleBatch(
                {t.name: np.zeros(t.static_shape or (), t.dtype) for t in entries}, []
            )
            for row, content in enumerate(contents[start : start + manifest.batch]):
                if isinstance(content, Path):
                    content = self.app.read(content)
                elif isinstance(content, dict):
                    content = dict(zip(batch.inputs, content.values()))
                own = rows(manifest, batch.inputs, row, row + 1)
                batch.contexts.append(self.app.preprocess(content, own))
            pad_batch(manifest, batch.inputs, len(batch.contexts))
            batches.append(batch)
        return batches


def _after_resizing(graph: Graph, manifest: Manifest) -> Graph:
    if not manifest.resized:
        return graph
    stages = manifest.stages[manifest.first_reader(manifest.image_input) :]
    outputs = [tensor.name for stage in stages for tensor in stage.outputs]
    return graph.extract([tensor.name for tensor in manifest.entries(resized=True)], outputs)


def open_sides(models: Sequence[Model], options: Options, *, on_arrays: bool) -> list[Side]:
    """A bundle says how its model was meant to be run, so that is opened first."""
    request = TaskRequest("tensors") if on_arrays else request_in(options)
    sides: dict[int, Side] = {}
    for index in sorted(range(2), key=lambda index: not is_bundle(models[index])):
        model, other = models[index], next(iter(sides.values()), None)
        name = os.fspath(model) if isinstance(model, (str, os.PathLike)) else model_name(model)
        if is_bundle(model):
            with open_whole(name) as bundle:
                sides[index] = Side(name, bundle, request)
        else:
            graph = _load_like(model, options, other if other and other.bundle else None)
            sides[index] = Side(name, graph, request)
    pair = [sides[0], sides[1]]
    for index, (side, other) in enumerate((pair, pair[::-1])):
        if isinstance(side.source, Graph) and not on_arrays and (task := _lent_task(other, side)):
            side.source.metadata[TASK] = with_task({}, task)[TASK]
            pair[index] = Side(side.name, side.source, request)
    if pair[0].name == pair[1].name:
        pair[0].name, pair[1].name = (f"{x.name} ({letter})" for x, letter in zip(pair, "AB"))
    _require_comparable(*pair, on_arrays=on_arrays)
    return pair


def _load_like(model: Model, options: Options, bundle: Side | None) -> Graph:
    """Load a model at the size, and with the classes, that its bundle was compiled for."""
    of_zoo = isinstance(model, str) and model.lower().startswith("zoo:")
    named = named_file(options.preprocess)
    made = bundle.manifest.provenance if bundle else None
    classes = options.classes or (made.options.get("classes") if made else None)

    def load(shapes: Any) -> Graph:
        weights = options.weights if is_darknet(model) else None
        given = weights, shapes, None, classes if of_zoo else None
        return load_model(model, *given, shapes_only=False, configuration=named)

    if bundle is None or options.input_shape is not None:
        return load(options.input_shape)
    compiled = {t.name: t.static_shape or () for t in task_of(bundle.manifest).model.inputs}
    try:
        graph = load(None)
    except InputError:
        with suppress(InputError):  # then the first error is the one to show
            return load(compiled)
        raise
    is_resized = any(
        tuple(t.shape[1:]) != compiled.get(t.name, tuple(t.shape))[1:] for t in graph.inputs
    )
    return load(compiled) if is_resized and same_layers(graph, bundle.unrounded) else graph


def same_layers(first: Graph, second: Graph) -> bool:
    return [layer.type for layer in first.layers] == [layer.type for layer in second.layers]


def _lent_task(lender: Side, model: Side) -> Task | None:
    """A model takes what it lacks of a task from any side, and its decoder from its own bundle.

    Pre-processing that it knows stays its own, so that a bundle with another does not pass.
    """
    task, own = replace(task_of(lender.manifest), embedding=None), task_of(model.manifest)
    if task.preprocessing is None or not task.is_settled or own.embedding is not None:
        return None
    if [shape[1:] for shape in task.model.shapes] != [shape[1:] for shape in own.model.shapes]:
        return None
    if own.preprocessing is None or not own.is_settled:
        return task
    if lender.bundle is None or not same_layers(lender.unrounded, model.graph):
        return None
    if own.name != task.name:
        return task
    return replace(own, decoder=task.decoder, names=task.names)


def _require_comparable(first: Side, second: Side, *, on_arrays: bool) -> None:
    if on_arrays:
        one, other = (
            [_frame_of(t, x.manifest) for t in x.manifest.inputs] for x in (first, second)
        )
        if one != other or first.manifest.resized or second.manifest.resized:
            raise InputError(
                f"{first.name} and {second.name} do not take the same arrays.",
                *(f"{side.name}: {side.app.model.describe()}" for side in (first, second)),
                "Compare them on images, which each pre-processes in its own way.",
            )
        return
    for side in (first, second):
        try:
            require_images(side.app, "the input")
        except InputError as error:
            raise InputError(f"{side.name}: {error.message}", *error.hints) from None
    if first.app.kind != second.app.kind:
        raise InputError(
            f"the results cannot be compared: {first.name} is run as {first.app.task.name}, and "
            f"{second.name} as {second.app.task.name}.",
            "Give both one application with --app. With --app features, outputs are compared.",
        )


def _frame_of(tensor: TensorSpec, manifest: Manifest) -> tuple[str, list[int | None]]:
    shape, axis = list(tensor.shape or ()), tensor.axis_of(manifest.batch)
    return np.dtype(tensor.dtype).kind, [1 if i == axis else n for i, n in enumerate(shape)]
