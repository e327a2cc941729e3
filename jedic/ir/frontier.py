"""Take many frames through a graph abreast, so that a node can change before any frame meets it."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import Callable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from jedic.arrays import Array
from jedic.board.cpu import available_cores
from jedic.ir import order
from jedic.ir.evaluate import open_session
from jedic.ir.graph import Graph
from jedic.ir.nodes import is_op, reads, writes

_MOST_THREADS = 8
_MOST_BYTES = 2**26  # of one tensor, for all frames, that wait in memory


class Frontier:
    """Large tensors wait in a folder. A quantized one waits as integers, at a quarter the size."""

    def __init__(self, graph: Graph, frames: int, folder: Path, plugins: Sequence[str]) -> None:
        self._opsets, self._folder, self._plugins = graph.opsets, folder, plugins
        self._waiting = graph.nodes
        self._held = {tensor.name: tensor for tensor in graph.inputs}
        self._values: list[dict[str, Array | Path]] = [{} for _ in range(frames)]
        self._files = count()

    def put(self, frame: int, values: Mapping[str, Array]) -> None:
        for name, value in values.items():
            self._values[frame][name] = value
            if value.nbytes * len(self._values) > _MOST_BYTES:
                self._values[frame][name] = path = self._folder / f"{next(self._files)}.npy"
                np.save(path, value)

    def advance(self, target: gs.Variable, take: Callable[[int, Array], None]) -> None:
        """Run no more nodes than a tensor needs. Hand `take` each frame's number and value."""
        nodes = order.needed(self._waiting, [target], self._held.values())
        done = {id(node) for node in nodes}
        still = {t.name for node in self._waiting if id(node) not in done for t in reads(node)}
        again = [x for x in nodes if is_op(x, "DequantizeLinear") and x.outputs[0].name in still]
        done -= set(map(id, again))
        self._waiting = [node for node in self._waiting if id(node) not in done]
        wanted = {target.name, *(t.name for node in self._waiting for t in reads(node))}
        inputs = {t.name: t for node in nodes for t in reads(node) if t.name in self._held}
        made = (tensor for node in nodes if id(node) in done for tensor in writes(node))
        outputs = {tensor.name: tensor for tensor in made if tensor.name in wanted}
        spent = self._held.keys() - wanted
        self._held = {name: t for name, t in {**self._held, **outputs}.items() if name in wanted}
        edges = [*inputs.values()], [*{**outputs, target.name: target}.values()]
        options = {"threads": 1, "simulate": True, "plugins": self._plugins}
        session = (
            open_session(nodes, edges[0], edges[1], self._opsets, **options) if nodes else None
        )

        def step(frame: int) -> None:
            values = {name: self._get(frame, name) for name in inputs or [target.name]}
            values = session.run(values) if session else values
            for gone in map(self._values[frame].pop, spent):
                if isinstance(gone, Path):
                    gone.unlink()
            self.put(frame, {name: values[name] for name in outputs})
            take(frame, values[target.name])

        # A few nodes are too little work to share out, so each thread takes a frame of its own.
        with ThreadPoolExecutor(min(available_cores(), _MOST_THREADS)) as pool:
            list(pool.map(step, range(len(self._values))))

    def _get(self, frame: int, name: str) -> Array:
        value = self._values[frame][name]
        return np.asarray(np.load(value) if isinstance(value, Path) else value)
