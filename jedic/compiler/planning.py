"""Turn the user's options into a target and a mapping."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from jedic import limits
from jedic.compiler.options import Options
from jedic.errors import InputError, choose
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
from jedic.targets import TARGETS, Dla, Target, find_target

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


def choose_dla(dla: Dla, options: Options) -> Dla:
    """Return the DLA with only as much room as --max-loadables leaves."""
    if options.max_loadables is None:
        return dla
    room = whole_number("--max-loadables", options.max_loadables, 1, dla.loadables_per_core)
    return replace(dla, loadables_per_core=room)
