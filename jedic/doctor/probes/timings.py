"""Whole networks on each device, as rows of the table that the cost model is fitted to."""

from __future__ import annotations

from functools import partial
from typing import Iterator, NamedTuple

from jedic.board.jetson import power_mode
from jedic.compiler import preparation
from jedic.compiler.compilation import Compilation
from jedic.doctor.probes.experiments import (
    compiled,
    estimated_ms,
    measured_ms,
    placement,
    set_ranges,
)
from jedic.doctor.probes.probe import SOURCE, Answer, Facts, Probe
from jedic.ir.nodes import writes
from jedic.mapping import kind_of
from jedic.models import load
from jedic.targets import Target

_RANGE = 8.0  # of every tensor: the results are not looked at
_SECONDS = 1800  # TensorRT times each of a GPU's kernels for each layer


class TimedNetwork(NamedTuple):
    name: str  # as the table of published timings has it
    model: str
    size: int = 416


NETWORKS = (
    TimedNetwork("yolov2 (ReLU)", "yolov2-relu"),
    TimedNetwork("yolov3 (ReLU)", "yolov3-relu"),
    TimedNetwork("yolov4", "yolov4"),
)


def timing_probes(target: Target, tensorrt: str) -> Iterator[Probe]:
    devices = [kind for kind in ("dla", "gpu") if kind in map(kind_of, target.devices)]
    board = ", ".join(filter(None, [_module(target), power_mode()]))
    for network in NETWORKS:
        for precision in ("int8", "fp16"):
            for device in devices:
                run = partial(_timing, network, device, precision, board, tensorrt)
                yield Probe("timings", f"{network.model}-{device}-{precision}", run, _SECONDS)


def _timing(network: TimedNetwork, device: str, precision: str, board: str, tensorrt: str) -> Facts:
    shape = [3, network.size, network.size]
    with compiled(
        load(f"zoo:{network.model}", input_shape=(1, *shape)),
        [preparation.simplify, preparation.fit_to_dla, _assume_ranges],
        [],
        split=device,
        precision=precision,
    ) as bundle:
        manifest = bundle.manifest
        predicted, found = estimated_ms(manifest), measured_ms(bundle)
    return {
        "network": network.name,
        "input": shape,
        "batch": 1,
        "board": board,
        "device": device,
        "precision": precision,
        "tensorrt": tensorrt,
        "ms": found,
        "kind": "network",
        "what": "sum of the stages' median times, one frame at a time; seeded weights",
        "source": SOURCE,
        "stages": ["+".join(stage.devices) for stage in manifest.stages],
        "placement": placement(manifest) if device == "dla" else None,
        "predicted_ms": predicted,
        "agrees": Answer({"ms": predicted}, {"ms": found}).agrees,
    }


def _assume_ranges(c: Compilation) -> None:
    if c.uses_int8:
        tensors = (*c.graph.inputs, *(tensor for node in c.graph.nodes for tensor in writes(node)))
        set_ranges(c, {tensor.name: _RANGE for tensor in tensors})


def _module(target: Target) -> str:
    """Return NVIDIA's name for it, such as AGX Orin or Xavier NX."""
    words = [word.upper() if word == "nx" else word.title() for word in target.name.split("-")]
    return " ".join(words if len(words) > 1 else ["AGX", *words])
