"""Turn the user's options into a target, a mapping, and tags on single layers."""

from __future__ import annotations

import logging
import re
from pathlib import Path
from typing import Any, Iterable, Iterator, Sequence
from typing import Mapping as Table

import onnx_graphsurgeon as gs

from jedic import limits
from jedic.compiler.options import Options
from jedic.errors import InputError, choose
from jedic.ir import Graph
from jedic.ir.nodes import DEVICE, PRECISION, STAGE
from jedic.mapping import (
    DEFAULT_STREAMS,
    PRECISIONS,
    Assignment,
    Mapping,
    assign_cores,
    kind_of,
    parse_split,
    per_stage,
    whole_number,
)
from jedic.runtime.machine import this_target
from jedic.search.measurements import read_studies
from jedic.targets import TARGETS, Target, find_target

AUTO = "auto"

_log = logging.getLogger(__name__)


def is_auto(split: str | None) -> bool:
    return split is not None and split.strip().lower() == AUTO


def choose_target(options: Options) -> Target:
    """The default is a profile's board, or this machine, or an Orin if this one lacks a device."""
    if options.target is not None:
        return find_target(options.target)
    if options.profile is not None and (studies := read_studies(Path(options.profile))):
        return find_target(studies[-1].target)
    here = this_target()
    if is_auto(options.split):
        wanted = {"dla"}
    else:
        stages = parse_split(options.split)[0] if options.split is not None else []
        wanted = {kind_of(device) for stage in stages for device in stage}
    lacking = sorted(wanted - {kind_of(device) for device in here.devices})
    if here.jetson or not lacking:
        return here
    _log.info(
        "this machine has no %s, so the target is orin. Choose another with --target.",
        " or ".join(kind.upper() for kind in lacking),
    )
    return TARGETS["orin"]


def choose_mapping(options: Options, split: str | None, target: Target, *, int8: bool) -> Mapping:
    """Combine a split with the options for each stage. `int8` changes the default precision."""
    written, cuts = parse_split(target.devices[0] if split is None else split)
    devices = assign_cores(written, target)
    settings = zip(
        devices,
        *(
            per_stage(f"--{name.replace('_', '-')}", getattr(options, name), len(devices))
            for name in ("precision", "streams", "aux_streams", "dla_sram", "cuda_graphs")
        ),
    )
    return Mapping(tuple(_assignment(target, int8, *values) for values in settings), cuts)


def _assignment(
    target: Target,
    int8: bool,
    devices: tuple[str, ...],
    precision: str | None,
    streams: str | None,
    aux_streams: str | None,
    dla_sram: str | None,
    cuda_graph: str | None,
) -> Assignment:
    on_cpu = set(devices) == {"cpu"}
    default = "int8" if int8 else "fp32" if on_cpu else "fp16"
    precision = choose("precision", precision or default, PRECISIONS)
    if on_cpu and precision == "fp16":
        _log.info("a cpu stage has no FP16 arithmetic, so it runs in FP32.")
        precision = "fp32"
    switch = choose("--cuda-graphs value", cuda_graph or "1", ["1", "0", "true", "false"])
    assignment = Assignment(
        devices,
        precision,
        whole_number("--streams", streams or DEFAULT_STREAMS, 1, limits.STREAMS),
        _optional_number("--aux-streams", aux_streams, 0, limits.STREAMS),
        _optional_number("--dla-sram", dla_sram, 4, 4096),
        switch in ("1", "true"),
    )
    if assignment.dla_sram and assignment.dla_sram & (assignment.dla_sram - 1):
        raise InputError(f"--dla-sram cannot be {dla_sram}.", "Give a power of two, in KiB.")
    if target.dla is not None and assignment.on_dla:
        if precision == "fp32":
            raise InputError(
                "the DLA has no FP32.",
                "Give its stages fp16 or int8, for example: --precision fp16:fp32",
            )
        if assignment.streams > (most := target.dla.loadables_per_core * len(devices)):
            raise InputError(
                f"{streams} streams would load more than a DLA core holds.", f"Use at most {most}."
            )
    return assignment


def _optional_number(option: str, value: str | None, lowest: int, highest: int) -> int | None:
    return whole_number(option, value, lowest, highest) if value else None


def tag_layers(
    graph: Graph, options: Options, stages: Sequence[Assignment], target: Target
) -> None:
    """Apply --pin and --layer-precision to a graph whose stages are tagged."""
    kinds = list(dict.fromkeys(map(kind_of, target.devices)))
    for node, kind in _layer_settings(graph, "--pin", options.pin, kinds):
        node.attrs[DEVICE] = kind
    setting = _layer_settings(graph, "--layer-precision", options.layer_precision, PRECISIONS)
    for node, precision in setting:
        stage = stages[node.attrs[STAGE]].precision
        if PRECISIONS.index(precision) > PRECISIONS.index(stage):
            raise InputError(
                f"a layer cannot be {precision} in a stage that is {stage}.",
                f"Make the stage {precision} with --precision, and raise the other layers.",
            )
        node.attrs[PRECISION] = precision


def _layer_settings(
    graph: Graph, option: str, given: Table[Any, str] | Sequence[str] | None, choices: Iterable[str]
) -> Iterator[tuple[gs.Node, str]]:
    """Read `LAYERS=VALUE` texts or a dict, where LAYERS is like `7`, `layer7` or `0-3,9`."""
    if not given:
        return
    if isinstance(given, Table):
        entries = [(str(layers), value) for layers, value in given.items()]
    else:
        texts = [given] if isinstance(given, str) else given
        entries = [(layers, value) for layers, _, value in (t.rpartition("=") for t in texts)]
    layers, choices = graph.layers, list(choices)
    for selection, value in entries:
        for part in selection.lower().replace("layer", "").split(","):
            match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
            if match is None or int(match[2] or match[1]) < int(match[1]):
                raise InputError(
                    f"{option} cannot read {selection or value!r} as layers.",
                    f"Write it like this: {option} 10-20={choices[0]}",
                )
            last = graph.layer(int(match[2] or match[1])).index
            chosen = choose(f"{option} value", value, choices)
            yield from ((n, chosen) for x in layers[int(match[1]) : last + 1] for n in x.nodes)
