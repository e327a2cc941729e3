"""Where a network is cut, and what runs each stage. Text is read here, once; the rest is values."""

from __future__ import annotations

import logging
import math
import re
import shlex
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import Any, Iterable, Literal, Optional, Sequence

import msgspec
from typing_extensions import Annotated, get_args

from jedic import limits
from jedic.errors import InputError, choose
from jedic.targets import Target

Precision = Literal["fp32", "fp16", "int8"]
PRECISIONS = get_args(Precision)
DEVICES = ("gpu", "cpu", "dla", "dla0", "dla1")
DEFAULT_STREAMS = 2

_FORM = "A split looks like dla:gpu@layer120 or gpu:dla0+dla1:gpu@layer30,layer79."

_log = logging.getLogger(__name__)


class StageOptions(msgspec.Struct, kw_only=True):
    """Each field is a key of the manifest, which an option in `options.py` sets."""

    precision: Precision
    streams: Annotated[int, msgspec.Meta(ge=1, le=limits.STREAMS)] = DEFAULT_STREAMS
    aux_streams: Optional[int] = None
    dla_sram: Optional[int] = None  # KiB
    cuda_graph: bool = True

    def options(self) -> dict[str, Any]:
        return {field: getattr(self, field) for field in StageOptions.__struct_fields__}


class Assignment(StageOptions, frozen=True):  # type: ignore[misc]
    """What runs one stage. With several devices, frames alternate between them."""

    devices: tuple[str, ...]

    @property
    def on_dla(self) -> bool:
        return any(kind_of(device) == "dla" for device in self.devices)

    @property
    def on_cpu(self) -> bool:
        return set(self.devices) == {"cpu"}

    @property
    def streams_per_turn(self) -> int:
        """The streams of each entry in `devices`. A DLA core loads a copy for each."""
        return math.ceil(self.streams / len(self.devices))


def kind_of(device: str) -> str:
    """Return "gpu", "cpu" or "dla"."""
    return device.rstrip("01")


@dataclass(frozen=True)
class Cut:
    """The end of a stage: a whole layer, or the node that produces a tensor."""

    layer: int | None = None
    tensor: str | None = None

    def __str__(self) -> str:
        return f"layer{self.layer}" if self.tensor is None else f"tensor:{self.tensor}"


class Split:
    """Each stage's devices, and the cuts: what --split says. It prints as that option's text."""

    def __init__(self, devices: Iterable[Sequence[str]], cuts: Iterable[Cut] = ()) -> None:
        self.devices = tuple(map(tuple, devices))
        self.cuts = tuple(cuts)  # without any, the stages get equal shares of the work

    def __str__(self) -> str:
        devices = ":".join(map("+".join, self.devices))
        return devices + ("@" + ",".join(map(str, self.cuts)) if self.cuts else "")

    def __repr__(self) -> str:
        return f"<Split {self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Split) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.devices, self.cuts))


@dataclass(frozen=True)
class Mapping:
    """A split, with the options of each stage."""

    stages: tuple[Assignment, ...]
    cuts: tuple[Cut, ...] = ()

    @property
    def split(self) -> Split:
        return Split((stage.devices for stage in self.stages), self.cuts)

    def __str__(self) -> str:
        return str(self.split)


def split_flags(split: object, stages: Sequence[Assignment]) -> str:
    """Return the flags that give a split these stages' speed: with their streams, if unusual."""
    flags = f"--split {shlex.quote(str(split))}"
    if any(stage.streams != DEFAULT_STREAMS for stage in stages):
        flags += f" --streams {':'.join(str(stage.streams) for stage in stages)}"
    return flags


def default_buffers(stages: Iterable[Assignment]) -> int:
    """Return one for each stream to work on, one being filled and one being read.

    A stream on the CPU gets three. It competes with the workers for cores, so batches reach it
    unevenly, and it would often stand idle.
    """
    weighted = (
        stage.streams_per_turn * (3 if device == "cpu" else 1)
        for stage in stages
        for device in stage.devices
    )
    return min(sum(weighted) + 2, limits.BUFFERS)


def assign(split: Split, target: Target, stages: Sequence[dict[str, Any]]) -> Mapping:
    """Give a split its cores, and each stage these of `StageOptions`. Refuse what cannot run."""
    devices = _assign_cores(split.devices, target)
    return Mapping(tuple(map(partial(_assignment, target), devices, stages)), split.cuts)


def _assignment(target: Target, devices: tuple[str, ...], options: dict[str, Any]) -> Assignment:
    on_cpu = set(devices) == {"cpu"}
    if options.setdefault("precision", "fp32" if on_cpu else "fp16") == "fp16" and on_cpu:
        _log.info("a cpu stage has no FP16 arithmetic, so it runs in FP32.")
        options["precision"] = "fp32"
    stage = Assignment(devices, **options)
    if target.dla is not None and stage.on_dla:
        if stage.precision == "fp32":
            raise InputError(
                "the DLA has no FP32.",
                "Give its stages fp16 or int8, for example: --precision fp16:fp32",
            )
        if stage.streams > (most := target.dla.loadables_per_core * len(devices)):
            raise InputError(
                f"{stage.streams} streams would load more than a DLA core holds.",
                f"Use at most {most}.",
            )
    return stage


def parse_split(spec: str) -> Split:
    head, at, tail = spec.strip().partition("@")
    if "," in head:
        raise InputError(f"the split {spec!r} joins devices with a comma, not a colon.", _FORM)
    stages = [stage.split("+") for stage in head.split(":")]
    if not all(device.strip() for stage in stages for device in stage):
        raise InputError(f"the split {spec!r} has a stage without a device.", _FORM)
    if len(stages) > limits.STAGES:
        raise InputError(f"the split has more than {limits.STAGES} stages.", "Use fewer.")
    devices = [tuple(choose("device", device, DEVICES) for device in stage) for stage in stages]

    # A tensor's name may hold a comma, so only a comma before another cut ends it.
    separator = r"(?i),(?=\s*(?:layer\s*\d|tensor:))" if "tensor:" in tail.lower() else ","
    cuts = tuple(parse_cut(text.strip()) for text in re.split(separator, tail)) if at else ()
    if cuts and len(cuts) != len(devices) - 1:
        raise InputError(
            f"the split {spec!r} has {len(devices)} stage(s), which take {len(devices) - 1} "
            f"cut(s), but gives {len(cuts)}.",
            _FORM,
        )
    return Split(devices, cuts)


def parse_cut(text: str) -> Cut:
    if match := re.fullmatch(r"(?i)layer\s*([0-9]{1,9})", text):
        return Cut(layer=int(match[1]))
    if match := re.fullmatch(r"(?is)tensor:(.+)", text):
        return Cut(tensor=match[1])
    raise InputError(
        f"{text!r} is not a cut.",
        f"Did you mean layer{text}?" if text.isdigit() else "",
        "A cut is layerN or tensor:NAME, and names the end of its stage.",
    )


def _assign_cores(stages: Sequence[Sequence[str]], target: Target) -> list[tuple[str, ...]]:
    """Turn each `dla` into the next unused core, and refuse devices that the target lacks."""
    cores = [device for device in target.devices if kind_of(device) == "dla"] or ["dla0"]
    named = {device for stage in stages for device in stage}
    turns = cycle(sorted(cores, key=lambda core: core in named))
    assigned = []
    for stage in stages:
        devices = tuple(next(turns) if device == "dla" else device for device in stage)
        for device in devices:
            if device not in target.devices:
                raise _missing(device, target)
            if device in cores and devices.count(device) > 1:
                raise InputError(
                    f"the stage {'+'.join(stage)} uses {device} twice.",
                    "A core runs one frame at a time; duplicate a stage with dla0+dla1.",
                )
        assigned.append(devices)
    return assigned


def _missing(device: str, target: Target) -> InputError:
    no_driver = kind_of(device) == "dla" and target.dla_cores and not target.tensorrt_has_dla
    return InputError(
        f"target {target} has no {device}; it has {', '.join(target.devices)}.",
        "TensorRT drives a Jetson's DLA up to 10.7, and AGX Orin's again from 11.4.1."
        if no_driver
        else "",
        "Change the split, or choose another --target.",
    )
