"""The graph that importers make, users edit and passes rewrite."""

from __future__ import annotations

import copy
import os
import re
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np
import onnx
import onnx_graphsurgeon as surgeon
from onnx_graphsurgeon import Constant, Node, Tensor, Variable

from jedic.arrays import Array
from jedic.bundle.manifest import TASK
from jedic.errors import InputError, listed, suggest, wrong_kind
from jedic.files import StrPath
from jedic.ir import order, stored
from jedic.ir.arguments import (
    TensorLike,
    TensorsLike,
    input_arrays,
    is_image,
    node_filter,
    require_node,
    several,
)
from jedic.ir.builder import Builder
from jedic.ir.check import check_structure
from jedic.ir.cloning import Cloner
from jedic.ir.evaluate import open_session
from jedic.ir.layers import Layer, LayerInfo, group_layers, number_layers
from jedic.ir.names import Names, all_tensors, make_names_unique
from jedic.ir.nodes import (
    LAYER,
    describe,
    disconnect,
    is_static,
    producer,
    reads,
    shape_text,
    tags,
    walk,
    writes,
)
from jedic.ir.shapes import ShapeInference
from jedic.ir.to_onnx import export_model
from jedic.ir.wire import write_model

OPSET = 17  # the newest that every JetPack from 5.1 parses
CONFIGURATION = "configuration"  # in the metadata: what the files beside the model say
# The metadata that says how to decode them.
_ABOUT_OUTPUTS = (TASK, "centernet", "class_names", "darknet")
_LAYER = re.compile(r"(?i)(?:layer ?)?(-?[0-9]{1,9})")


class Origin(NamedTuple):
    """The ONNX file that a graph was imported from."""

    path: Path
    batches: tuple[int, int] | None  # the file's fixed batch size and the graph's, if they differ
    has_disputed_windows: bool


class Graph:
    """A model with numbered layers. Its nodes and tensors are GraphSurgeon's.

    Copies share weight arrays: replace an array, and never write into one.
    """

    def __init__(
        self,
        gs: surgeon.Graph | None = None,
        name: str = "model",
        properties: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(gs, (surgeon.Graph, type(None))):
            raise wrong_kind(gs, "a GraphSurgeon graph", "Make a graph with: jedic.load(model)")
        self._gs = surgeon.Graph(opset=OPSET) if gs is None else gs
        self.name = name
        self.metadata: dict[str, Any] = {}  # JSON values, saved with the graph
        self.properties = dict(properties or {})  # other tools' ONNX metadata, kept as found
        self.origin: Origin | None = None  # a copy has none, as it may have been edited
        self._layer_table: list[LayerInfo] = []
        if (saved := self.properties.pop(stored.KEY, None)) is not None:
            self._layer_table, self.metadata = stored.restore(saved, self._gs.nodes)
        self._names: Names | None = None
        # Edits wait here, by the node that they replace, so that many cost one pass over the list.
        self._splices: dict[int, tuple[Node, list[Node]]] = {}

    # Looking things up

    @property
    def gs(self) -> surgeon.Graph:
        """The GraphSurgeon graph. After editing it directly, call `refresh`."""
        if self._splices:
            nodes, waiting = [], self._gs.nodes[::-1]
            while waiting:
                node = waiting.pop()
                if id(node) in self._splices:
                    waiting.extend(reversed(self._splices.pop(id(node))[1]))
                else:
                    nodes.append(node)
            self._gs.nodes[:] = nodes
            self._splices.clear()
        return self._gs

    @property
    def nodes(self) -> list[Node]:
        """The nodes in running order, as a list that later edits leave alone."""
        return list(self.gs.nodes)

    @property
    def inputs(self) -> list[Variable]:
        return list(self._gs.inputs)

    @property
    def outputs(self) -> list[Variable]:
        return list(self._gs.outputs)

    @property
    def opsets(self) -> dict[str, int]:
        """The operator set's version by domain. The standard domain is ""."""
        domains = {item.domain: item.version for item in self._gs.import_domains or ()}
        domains.pop("ai.onnx", None)
        return {**domains, "": self._gs.opset}

    @property
    def layers(self) -> list[Layer]:
        return group_layers(self.gs, self._layer_table)

    def layer(self, index: int | str) -> Layer:
        """Return the layer of that number, which may be written like "layer20"."""
        if not (match := _LAYER.fullmatch(str(index))):
            raise InputError(f"{index!r} is not a layer's number.", 'Give it like 20 or "layer20".')
        if not -len(self._layer_table) <= (number := int(match[1])) < len(self._layer_table):
            raise InputError(
                f"there is no layer {number}: {self.name} has layers 0 to "
                f"{len(self._layer_table) - 1}.",
                "List them with: jedic inspect MODEL --all",
            )
        return self.layers[number]

    def find(
        self, *ops: str, name: str | None = None, where: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        """Return the nodes that are one of `ops` (any, if none is given) and satisfy `where`.

        `name` is a pattern like "*/head/*", for the name of a node or of one of its outputs. Such
        a pattern may also stand among the `ops`.
        """
        return list(filter(node_filter(ops, name, where), self.gs.nodes))

    def tensor(self, name: TensorLike) -> Tensor:
        """Return the tensor of that name, or a layer's output. A tensor is returned as it is."""
        if isinstance(name, Tensor):
            return name
        if isinstance(name, Layer):
            return self.layer(name.index).output
        if not isinstance(name, str):
            raise wrong_kind(name, "a tensor", 'Give a tensor, its name, a layer or "layer20".')
        for tensor in (*self._gs.inputs, *(t for n in self.gs.nodes for t in n.outputs + n.inputs)):
            if name and tensor.name == name:
                return tensor
        if name.lower().startswith("layer") and _LAYER.fullmatch(name):
            return self.layer(name).output
        names = [tensor.name for tensor in all_tensors(self.gs)]
        if name in names:
            raise InputError(
                f"tensor {name!r} lies inside the body of an If or Loop, which cannot be divided.",
                "Use a tensor before or after that node.",
            )
        raise InputError(
            f"{self.name} has no tensor named {name!r}.",
            suggest(name, names),
            "List each layer's output with: jedic inspect MODEL --all",
        )

    def is_output(self, tensor: TensorLike) -> bool:
        tensor = self.tensor(tensor)
        return any(tensor is output for output in self._gs.outputs)

    def sole_reader(self, tensor: TensorLike) -> Node | None:
        """Return the one node that needs a tensor, or None if anything else does too."""
        readers = self.tensor(tensor).outputs
        alone = readers and all(reader is readers[0] for reader in readers)
        return readers[0] if alone and not self.is_output(tensor) else None

    # Editing

    def add_input(self, name: str, shape: Sequence[int], dtype: Any = np.float32) -> Variable:
        if not isinstance(name, str) or not isinstance(shape, (list, tuple, np.ndarray)):
            raise InputError("an input needs a name and a shape.", 'Give them like "x", (1, 8).')
        tensor = Variable(self._taken_names().fresh(name), np.dtype(dtype), list(shape))
        self._gs.inputs.append(tensor)
        return tensor

    def add_output(self, tensor: TensorLike) -> None:
        tensor = self.tensor(tensor)
        if not self.is_output(tensor):
            self._gs.outputs.append(tensor)

    def swap_output(self, old: TensorLike, new: TensorLike) -> None:
        """Make `new` a model output in the place of `old`, and under its name."""
        old, new = self.tensor(old), self.tensor(new)
        self._gs.outputs = [new if tensor is old else tensor for tensor in self._gs.outputs]
        old.name, new.name = new.name, old.name

    @contextmanager
    def append(self, layer: str | None = None, *, alias: int | None = None) -> Iterator[Builder]:
        """Add nodes at the end. With `layer`, a type, they form a new layer.

        A layer that gets no nodes passes on layer `alias`, by default the one before it.
        """
        index = len(self._layer_table)
        new_tags = {LAYER: index} if layer else {}
        with self._building(f"layer{index}" if layer else "added", new_tags) as new:
            yield new
        self._gs.nodes.extend(new.nodes)
        if layer:
            self._layer_table.append(LayerInfo(layer, alias))

    @contextmanager
    def replace(self, node: Node) -> Iterator[Builder]:
        """Put new nodes in the place of `node`, with its layer, device and precision.

        The last new node takes over the old outputs, names included. Nodes that only the old one
        needed go with it. If the block makes no node, nothing changes.
        """
        require_node(node)
        old = writes(node)
        with self._building(old[0].name, tags(node)) as new:
            yield new
            if new.results and len(new.results) != len(old):
                raise InputError(
                    f"{describe(node)} has {len(old)} outputs, its replacement {len(new.results)}.",
                    "Name one tensor for each with new.result(...).",
                )
        if not new.results:
            return
        for tensor, result in zip(old, list(new.results)):
            if not any(producer(result) is made for made in new.nodes):
                result = new.op("Identity", result)
            maker = producer(result)
            assert maker is not None
            if result.dtype is not None and (is_static(result) or tensor.shape is None):
                tensor.dtype, tensor.shape = result.dtype, result.shape
            self.redirect(result, tensor)
            maker.outputs = [tensor if output is result else output for output in maker.outputs]
        self._discard(node, new.nodes)

    @contextmanager
    def insert_after(self, tensor: TensorLike) -> Iterator[Builder]:
        """Put new nodes between a tensor and everything that reads it.

        After a model output, the result takes the output's place and name.
        """
        tensor = self.tensor(tensor)
        source, readers = producer(tensor), list(tensor.outputs)
        with self._building(tensor.name, tags(source) if source is not None else {}) as new:
            yield new
        if not new.nodes:
            return
        result = new.results[0]
        self.redirect(tensor, result, readers)
        if self.is_output(tensor) and source is not None:
            self.swap_output(tensor, result)
        if source is None:
            self._gs.nodes[:0] = new.nodes
        else:
            waiting = self._splices.setdefault(id(source), (source, [source]))[1]
            waiting[1:1] = new.nodes

    def remove(self, node: Node) -> None:
        """Take out a node. Whatever read its first output reads its first input instead."""
        require_node(node)
        first, *others = node.outputs
        if any(tensor.outputs or self.is_output(tensor) for tensor in others):
            raise InputError(
                f"cannot remove {describe(node)}: more than its first output is in use.",
                "Use graph.replace to say what takes the place of each.",
            )
        source = node.inputs[0]
        if self.is_output(first):
            if producer(source) is None or self.is_output(source):
                with self.replace(node) as new:  # both names must survive
                    new.result(source)
                return
            self.swap_output(first, source)
        self.redirect(first, source)
        self._discard(node, [])

    def redirect(
        self, old: TensorLike, new: TensorLike, readers: Iterable[Node] | None = None
    ) -> None:
        """Make the readers of `old` (all of them, by default) read `new`."""
        old, new = self.tensor(old), self.tensor(new)
        for reader in list(old.outputs if readers is None else readers):
            for index, tensor in enumerate(reader.inputs):
                if tensor is old:
                    reader.inputs[index] = new

    def set_input(self, node: Node, index: int, value: TensorLike | Array) -> None:
        """Make one input of a node this tensor, or a new constant of this array."""
        require_node(node)
        if not isinstance(index, (int, np.integer)):
            raise wrong_kind(index, "an input's place", "Give its number, from 0.")
        if isinstance(value, (np.ndarray, np.generic)):
            value = self.constant(f"{node.name}/input{index}", value)
        value = self.tensor(value)
        node.inputs.extend([Variable.empty() for _ in range(index + 1 - len(node.inputs))])
        node.inputs[index] = value

    def constant(self, name: str, values: Any) -> Constant:
        """Make a constant, with `name` or a free name like it."""
        return Constant(self._taken_names().fresh(name), np.asarray(values))

    def prune(self) -> None:
        """Drop the nodes that no output needs."""
        kept = order.needed(self.gs.nodes, self._gs.outputs)
        live = {id(node) for node in kept}
        for node in self._gs.nodes:
            if id(node) not in live:
                disconnect(node)
        self._gs.nodes[:] = kept

    def apply(self, *passes: Callable[[Graph], object]) -> None:
        """Run passes, which are functions that edit a graph, and name any that breaks it."""
        for run in passes:
            if not callable(run):
                raise wrong_kind(run, "a pass", "Give functions of a graph, each by itself.")
            run(self)
            try:
                self.refresh()
            except InputError as error:
                name = getattr(run, "__name__", repr(run))
                raise InputError(
                    f"pass {name} broke the graph: {error.message}", *error.hints
                ) from None

    def refresh(self) -> None:
        """Sort and check the nodes, and bring shapes and layer numbers up to date."""
        self._gs.nodes[:] = order.sort(self.gs.nodes)
        self.check()
        if not all(node.name for node in self._gs.nodes):
            make_names_unique(self._gs)
        self._names = None
        ShapeInference(self.opsets).visit_all(self._gs.nodes)
        number_layers(self._gs.nodes, self._layer_table)

    def check(self) -> None:
        """Raise InputError if a name is used twice or a tensor lacks its one source."""
        check_structure(self.gs)

    # New graphs from old

    def copy(self) -> Graph:
        return self.subgraph(self.gs.nodes, self.inputs, self.outputs)

    def subgraph(
        self, nodes: Iterable[Node], inputs: Iterable[Tensor], outputs: Iterable[Tensor]
    ) -> Graph:
        """Return a graph of copies of exactly these nodes, which keep their layer numbers."""
        gs = self._gs
        part = surgeon.Graph(
            list(nodes), list(inputs), list(outputs), self.name, None, gs.opset, gs.import_domains
        )
        graph = Graph(Cloner().graph(part), self.name, self.properties)
        graph.metadata = copy.deepcopy(self.metadata)
        graph._layer_table = list(self._layer_table)
        return graph

    def extract(self, inputs: TensorsLike = None, outputs: TensorsLike = None) -> Graph:
        """Return the part that computes `outputs` from `inputs` (by default, the model's own)."""
        starts = [self.tensor(tensor) for tensor in several(inputs) or self.inputs]
        ends = [self.tensor(tensor) for tensor in several(outputs) or self.outputs]
        nodes = order.needed(self.gs.nodes, ends, starts)
        used = {t.name for node in nodes for t in reads(node)} | {t.name for t in ends}
        if missing := used & {t.name for t in self.inputs} - {t.name for t in starts}:
            raise InputError(
                f"those outputs also depend on {listed(sorted(missing))}, by a path that passes "
                "none of the given inputs.",
                "Add the tensors that skip over the cut to the inputs.",
            )
        part = self.subgraph(nodes, [t for t in starts if t.name in used], ends)
        for tensor in filter(producer, part.inputs):  # its node is needed for another output
            writer, unused = tensor.inputs[0], tensor.copy()
            unused.name = part._taken_names().fresh(tensor.name)
            writer.outputs = [unused if t is tensor else t for t in writer.outputs]
        if starts[0] is not self.inputs[0]:
            for key in (CONFIGURATION, TASK):
                part.metadata.pop(key, None)
        if [t.name for t in ends] != [t.name for t in self.outputs]:
            for key in _ABOUT_OUTPUTS:
                part.metadata.pop(key, None)
            if "darknet" in self.metadata and starts[0] is self.inputs[0]:
                part.metadata["darknet"] = {**self.metadata["darknet"], "cut": True}
        return part

    def join(self, second: Graph, connect: Mapping[str, str] | None = None) -> Graph:
        """Return a model that feeds this one's outputs to `second`.

        `connect` maps outputs of this model to inputs of the second. Without it they are paired
        by name, or else in order. The second model's layers are numbered after this one's.
        """
        require_graph(second)
        if not isinstance(connect or {}, Mapping):
            raise wrong_kind(connect, "a dict", "Pair them with connect={OUTPUT: INPUT}.")
        if second.opsets[""] != self.opsets[""]:
            raise InputError(
                f"cannot join models of opsets {self.opsets['']} and {second.opsets['']}.",
                "Export both with the same opset.",
            )
        joined = self.copy()
        pairs = [
            (joined.tensor(self.tensor(output).name), second.tensor(entry))
            for output, entry in (connect or _pair_up(self.outputs, second.inputs)).items()
        ]
        cloner = Cloner(joined._taken_names().fresh)
        for output, entry in pairs:
            if (output.dtype, list(output.shape or ())) != (entry.dtype, list(entry.shape or ())):
                raise InputError(
                    f"cannot feed {output.name!r} ({output.dtype} {shape_text(output.shape)}) to "
                    f"{entry.name!r} ({entry.dtype} {shape_text(entry.shape)}).",
                    "Insert a Resize, Reshape or Cast first, or pair them with connect=.",
                )
            cloner.substitute(entry, output)
        added = cloner.graph(second.gs)

        offset = len(joined._layer_table)
        for node in added.nodes:
            if LAYER in node.attrs:
                node.attrs[LAYER] += offset
        joined._layer_table += [
            LayerInfo(kind, None if alias is None else alias + offset)
            for kind, alias in second._layer_table
        ]
        inner = {output.name for output, _ in pairs}
        gs = joined._gs
        gs.nodes.extend(added.nodes)
        gs.inputs = joined.inputs + [t for t in added.inputs if t.name not in inner]
        gs.outputs = [t for t in joined.outputs if t.name not in inner] + list(added.outputs)
        domains = {**second.opsets, **self.opsets}
        gs.import_domains = [onnx.helper.make_opsetid(*item) for item in domains.items()]
        later = {key: value for key, value in second.metadata.items() if key != CONFIGURATION}
        joined.metadata.update(copy.deepcopy(later))
        joined.metadata.pop(TASK, None)  # it ties one model's input to its outputs
        joined.properties.update(second.properties)  # its outputs are the ones that they describe
        joined.refresh()
        return joined

    # Running and saving

    def run(
        self, inputs: Any, outputs: TensorsLike = None, *, preprocess: StrPath | None = None
    ) -> dict[str, Array]:
        """Run once on ONNX Runtime. `outputs` may name any tensors, and are then the result's keys.

        `inputs` is a dict of arrays, one array, or an image, which is prepared as a bundle would.
        """
        if is_image(inputs, self.inputs):  # tasks are built on this module, so theirs is named
            inputs = import_module("jedic.passes.outline").prepared(self, inputs, preprocess)
        arrays, asked = input_arrays(inputs, self.inputs), several(outputs) or self.outputs
        wanted = {x if isinstance(x, str) else self.tensor(x).name: self.tensor(x) for x in asked}
        ends = [*{tensor.name: tensor for tensor in wanted.values()}.values()]
        nodes = order.needed(order.sort(self.gs.nodes), ends)
        found = open_session(nodes, self.inputs, ends, self.opsets).run(arrays)
        return {key: found[tensor.name] for key, tensor in wanted.items()}

    def save(self, path: StrPath) -> None:
        """Write a plain ONNX file, from which `jedic.load` restores layers and metadata."""
        if not isinstance(path, (str, os.PathLike)):
            raise wrong_kind(path, "a path", "Give a file's name, like model.onnx.")
        self.refresh()
        nodes = self._gs.nodes
        model, weights = export_model(nodes, self.inputs, self.outputs, self.opsets, self.name)
        ours = stored.encode(nodes, self._layer_table, self.metadata)
        onnx.helper.set_model_props(model, {**self.properties, stored.KEY: ours})
        write_model(Path(path), model, weights)

    def __repr__(self) -> str:
        return f"<Graph {self.name}: {len(self._layer_table)} layers, {len(self.gs.nodes)} nodes>"

    def _repr_html_(self) -> str:
        """Show the page in a notebook. Its module is named, as it is built on this one."""
        return str(import_module("jedic.report.notebook").of_graph(self))

    def _taken_names(self) -> Names:
        if self._names is None:
            items = (*walk(self.gs.nodes), *all_tensors(self.gs))
            self._names = Names(item.name for item in items)
        return self._names

    @contextmanager
    def _building(self, scope: str, new_tags: Mapping[str, Any]) -> Iterator[Builder]:
        builder = Builder(self._taken_names(), self.opsets, scope, new_tags, self.tensor)
        try:
            yield builder
        except BaseException:
            builder.discard()
            raise

    def _discard(self, node: Node, successors: list[Node]) -> None:
        """Swap a node for its successors, and drop whatever only that node needed."""
        waiting = [(node, successors)]
        while waiting:
            node, successors = waiting.pop()
            inserted = self._splices.get(id(node), (node, [node]))[1][1:]
            self._splices[id(node)] = node, successors + inserted
            sources = {id(s): s for s in map(producer, reads(node)) if s is not None}
            disconnect(node)
            for source in sources.values():
                if not any(t.outputs or self.is_output(t) for t in source.outputs):
                    waiting.append((source, []))


def require_graph(given: object) -> None:
    if not isinstance(given, Graph):
        raise wrong_kind(given, "a graph", "Make one with: jedic.load(model)")


def _pair_up(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> dict[str, str]:
    offered, wanted = [t.name for t in outputs], [t.name for t in inputs]
    if same := [name for name in wanted if name in offered]:
        return dict(zip(same, same))
    if len(offered) != len(wanted):
        raise InputError(
            f"cannot tell which outputs ({listed(offered)}) feed which inputs ({listed(wanted)}).",
            "Pair them with connect={OUTPUT: INPUT}.",
        )
    return dict(zip(offered, wanted))
