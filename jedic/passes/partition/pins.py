"""Read the options that name single layers, and tag their nodes."""

from __future__ import annotations

import logging
import re
from typing import Any, Iterable, Iterator, Mapping, Sequence, Union

import onnx_graphsurgeon as gs

from jedic.errors import InputError, choose
from jedic.ir import Graph
from jedic.ir.layers import after_merging
from jedic.ir.nodes import DEVICE, PRECISION, STAGE
from jedic.mapping import (
    PRECISIONS,
    Assignment,
    kind_of,
)
from jedic.targets import Target

LayerSettings = Union[Mapping[Any, str], Sequence[str], None]

_log = logging.getLogger(__name__)


def pin_layers(
    graph: Graph,
    devices: LayerSettings,
    precisions: LayerSettings,
    stages: Sequence[Assignment],
    target: Target,
) -> None:
    """Apply --pin and --layer-precision to a graph whose stages are tagged."""
    kinds = list(dict.fromkeys(map(kind_of, target.devices)))
    for node, kind in _layer_settings(graph, "--pin", devices, kinds):
        node.attrs[DEVICE] = kind
    setting = _layer_settings(graph, "--layer-precision", precisions, PRECISIONS)
    for node, precision in setting:
        stage = stages[node.attrs[STAGE]].precision
        if PRECISIONS.index(precision) > PRECISIONS.index(stage):
            raise InputError(
                f"a layer cannot be {precision} in a stage that is {stage}.",
                f"Make the stage {precision} with --precision, and raise the other layers.",
            )
        node.attrs[PRECISION] = precision


def _layer_settings(
    graph: Graph,
    option: str,
    given: LayerSettings,
    choices: Iterable[str],
) -> Iterator[tuple[gs.Node, str]]:
    """Read `LAYERS=VALUE` texts or a dict, where LAYERS is like `7`, `layer7` or `0-3,9`."""
    if not given:
        return
    if isinstance(given, Mapping):
        entries = [(str(layers), value) for layers, value in given.items()]
    else:
        texts = [given] if isinstance(given, str) else given
        entries = [(layers, value) for layers, _, value in (t.rpartition("=") for t in texts)]
    layers, choices = graph.layers, list(choices)
    for selection, value in entries:
        numbers = layer_numbers(graph, option, selection or f"={value}", f"10-20={choices[0]}")
        chosen = choose(f"{option} value", value, choices)
        if not (nodes := [node for number in numbers for node in layers[number].nodes]):
            _log.warning("%s %s changes nothing, as that layer is empty.", option, selection)
        yield from ((node, chosen) for node in nodes)


def layer_numbers(graph: Graph, option: str, given: Any, example: str = "0-3,9") -> list[int]:
    """Read a text like `7`, `layer7` or `0-3,9`, or a list of those."""
    numbers: list[int] = []
    for text in map(str, given if isinstance(given, (list, tuple, set, range)) else [given]):
        for part in text.lower().replace("layer", "").split(","):
            match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
            if match is None or int(match[2] or match[1]) < int(match[1]):
                raise InputError(
                    f"{option} cannot read {text.lstrip('=')!r} as layers.",
                    f"Write it like this: {option} {example}",
                )
            numbers += range(int(match[1]), graph.layer(int(match[2] or match[1])).index + 1)
    return after_merging(graph.metadata, numbers)
