"""Time a bundle's kernels with its engines' profilers, and trace each to the user's layers."""

from __future__ import annotations

import copy
import math
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Iterable, Iterator, Mapping, Sequence

import numpy as np

from jedic.arrays import Array
from jedic.backends.tensorrt.inspector import EngineLayer, engine_layers
from jedic.bundle.manifest import Stage
from jedic.bundle.reader import Bundle, open_whole
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.ir.nodes import layer_of, writes
from jedic.mapping import kind_of
from jedic.models import load
from jedic.runtime.driver import Slot, Stream
from jedic.runtime.host.sessions import Session
from jedic.runtime.loading import Loaded, usable_loader
from jedic.runtime.plugins import onnxruntime_plugins
from jedic.runtime.stepping import TIMEOUT, closing, run_stage
from jedic.runtime.tensorrt.engines import Engine

_RUNS = 3, 50  # the fewest and the most, of each stage
_CPU_REFORMATS = ("ReorderInput", "ReorderOutput")


@dataclass(frozen=True)
class TimedKernel:
    stage: int
    device: str  # on which it was timed
    name: str
    ms: float  # the median, for one batch
    layers: list[int]  # whose work it does; none if that cannot be told
    is_reformat: bool


def time_kernels(
    path: StrPath, seconds: float, plugins: Sequence[StrPath] = (), backend: str | None = None
) -> list[TimedKernel]:
    """Run each stage alone for its share of `seconds`. A back end of the user's gives none."""
    kernels: list[TimedKernel] = []
    with open_whole(path) as bundle:
        manifest, stored = bundle.manifest, bundle.self_test() or {}
        seconds /= len(manifest.stages)
        tensors = {
            t.name: stored.get(t.name, np.ones(t.static_shape or (), t.dtype))
            for t in manifest.inputs
        }
        has_plans = usable_loader(manifest, backend)[0] is not None
        if has_plans:
            kernels += _on_devices(bundle, tensors, seconds, plugins, backend)
        for index, stage in enumerate(manifest.stages):
            if not has_plans or stage.devices[-1] == "cpu":
                kernels += _on_the_cpu(bundle, index, tensors, seconds, plugins)
    return sorted(kernels, key=lambda kernel: kernel.stage)


def _runs(seconds: float) -> Iterator[int]:
    end = perf_counter() + seconds
    return (run for run in range(_RUNS[1]) if run < _RUNS[0] or perf_counter() < end)


def _on_devices(
    bundle: Bundle,
    tensors: dict[str, Array],
    seconds: float,
    plugins: Sequence[StrPath],
    backend: str | None,
) -> list[TimedKernel]:
    """Add to `tensors` what the stages write. A duplicated stage goes by its last device."""
    plain = copy.deepcopy(bundle)
    for stage in plain.manifest.stages:  # a profiler sees nothing of a CUDA graph's replay
        stage.devices, stage.streams, stage.cuda_graph = stage.devices[-1:], 1, False
    loaded, kernels = Loaded(plain, plugins=plugins, backend=backend, timed=True), []
    with closing(loaded) as driver:
        slot = driver.new_slot(TIMEOUT)
        for name, buffer in slot.inputs().items():
            buffer[...] = tensors[name]
        for stage, (stream,), (placed,) in zip(
            plain.manifest.stages, driver.streams, loaded.stages
        ):
            run_stage(stream, slot, TIMEOUT)  # the first is slow
            tensors.update({t.name: slot.peek(t.name).copy() for t in stage.outputs})
            if isinstance(placed.program, Engine):
                graph = load(bundle.file(stage.onnx))
                kernels += _of_an_engine(placed.program, graph, stream, slot, seconds)
    return kernels


def _of_an_engine(
    engine: Engine, graph: Graph, stream: Stream, slot: Slot, seconds: float
) -> list[TimedKernel]:
    spans = [run_stage(stream, slot, TIMEOUT).times() for _ in range(_RUNS[0])]
    runs: list[list[tuple[str, float]]] = []
    engine.profile(lambda name, ms: runs[-1].append((name, ms)))
    for _ in _runs(seconds):
        runs.append([])
        run_stage(stream, slot, TIMEOUT)
    described = {layer.name: layer for layer in engine_layers(engine.description())}
    layers, loadables = {node.name: layer_of(node) for node in graph.nodes}, []
    kernels: list[TimedKernel] = []
    for name, ms in _medians(runs):
        if (own := described.get(name, EngineLayer(name, ""))).does_nothing:
            continue
        is_loadable = own.layer_type == "DLA" or (not own.layer_type and "ForeignNode" in name)
        if is_loadable and kind_of(stream.device) == "dla":
            loadables.append(len(kernels))
        device = stream.device if len(kernels) in loadables else "gpu"
        kernels.append(
            TimedKernel(
                stream.stage, device, name, ms, own.numbers(layers), own.is_reformat(layers)
            )
        )
    return _with_waits_moved(kernels, loadables, 1e3 * median(end - start for start, end in spans))


def _with_waits_moved(
    kernels: list[TimedKernel], loadables: Sequence[int], whole: float
) -> list[TimedKernel]:
    """The profiler times only the launch of a DLA loadable, and bills the wait to the next kernel.

    Where none follows, the wait is what the kernels leave of the `whole` stage's time.
    """
    ms = [kernel.ms for kernel in kernels]
    for place in loadables:
        if place + 1 == len(ms):
            ms[place] += max(whole - math.fsum(ms), 0)
        elif place + 1 not in loadables and ms[place + 1] > ms[place]:
            ms[place : place + 2] = ms[place] + ms[place + 1], 0.0
    return [replace(kernel, ms=own) for kernel, own in zip(kernels, ms)]


def _medians(runs: Iterable[Iterable[tuple[str, float]]]) -> list[tuple[str, float]]:
    """Two kernels may have one name, so each goes by its turn among those."""
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for run in runs:
        turns: Counter[str] = Counter()
        for name, ms in run:
            turns[name] += 1
            times[name, turns[name]].append(ms)
    return [(name, median(each)) for (name, _), each in times.items()]


def _on_the_cpu(
    bundle: Bundle,
    index: int,
    tensors: dict[str, Array],
    seconds: float,
    plugins: Sequence[StrPath],
) -> list[TimedKernel]:
    stage: Stage = bundle.manifest.stages[index]
    path, libraries = bundle.file(stage.cpu_graph), onnxruntime_plugins(plugins)
    with tempfile.TemporaryDirectory(prefix="jedic-") as folder:
        simulate = stage.precision == "int8"
        session = Session(path, simulate=simulate, plugins=libraries, profile=Path(folder))
        for count in _runs(seconds):  # noqa: B007
            tensors.update(session.run(tensors))
        events = session.end_profile()
    each = len(events) // (count + 1)
    runs = ([(x[0], x[2]) for x in events[at : at + each]] for at in range(each, len(events), each))
    operators = {name: operator for name, operator, _ in events}
    layers = _layers_by_name(load(path))
    return [
        TimedKernel(index, "cpu", name, ms, [] if is_copy else _named_in(name, layers), is_copy)
        for name, ms in _medians(runs if each else ())
        for is_copy in [operators[name] in _CPU_REFORMATS]
    ]


def _layers_by_name(graph: Graph) -> dict[str, int]:
    return {
        name: layer
        for node in graph.nodes
        if (layer := layer_of(node)) is not None
        for name in (node.name, *(tensor.name for tensor in writes(node)))
    }


def _named_in(kernel: str, layers: Mapping[str, int]) -> list[int]:
    """ONNX Runtime names a fused kernel after one of its nodes or tensors, and adds to that."""
    names = (name for name in layers if kernel.startswith((name, f"fused {name}")))
    longest = kernel if kernel in layers else max(names, key=len, default=None)
    return [] if longest is None else [layers[longest]]
