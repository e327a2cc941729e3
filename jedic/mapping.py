"""Where a network is cut, and what runs each stage."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from itertools import cycle
from typing import Iterable, Protocol, Sequence, TypeVar

from jedic import limits
from jedic.errors import InputError, choose
from jedic.targets import Target

DEVICES = ("gpu", "cpu", "dla", "dla0", "dla1")
PRECISIONS = ("fp32", "fp16", "int8")
DEFAULT_STREAMS = 2

T = TypeVar("T")

_FORM = "A split looks like dla:gpu@layer120 or gpu:dla0+dla1:gpu@layer30,layer79."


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


@dataclass(frozen=True)
class Assignment:
    """What runs one stage. With several devices, frames alternate between them."""

    devices: tuple[str, ...]
    precision: str
    streams: int = DEFAULT_STREAMS
    aux_streams: int | None = None
    dla_sram: int | None = None  # KiB
    cuda_graph: bool = True

    @property
    def on_dla(self) -> bool:
        return any(kind_of(device) == "dla" for device in self.devices)

    @property
    def on_cpu(self) -> bool:
        return set(self.devices) == {"cpu"}


@dataclass(frozen=True)
class Mapping:
    stages: tuple[Assignment, ...]
    cuts: tuple[Cut, ...] = ()  # without any, the stages get equal shares of the work

    def __str__(self) -> str:
        """Return the --split value that gives these devices and cuts."""
        devices = ":".join("+".join(stage.devices) for stage in self.stages)
        return devices + ("@" + ",".join(map(str, self.cuts)) if self.cuts else "")


class _Streamed(Protocol):
    """An Assignment, or a stage in a manifest."""

    @property
    def devices(self) -> Sequence[str]: ...

    @property
    def streams(self) -> int: ...


def streams_per_turn(stage: _Streamed) -> int:
    """Return the streams of each entry in a stage's devices. A DLA core loads a copy for each."""
    return math.ceil(stage.streams / len(stage.devices))


def default_buffers(stages: Iterable[_Streamed]) -> int:
    """Return one for each stream to work on, one being filled and one being read.

    A stream on the CPU gets three. It competes with the workers for cores, so batches reach it
    unevenly, and it would often stand idle.
    """
    weighted = (
        streams_per_turn(stage) * (3 if device == "cpu" else 1)
        for stage in stages
        for device in stage.devices
    )
    return min(sum(weighted) + 2, limits.BUFFERS)


def parse_split(spec: str) -> tuple[list[tuple[str, ...]], tuple[Cut, ...]]:
    """Return each stage's devices as written, and the cuts."""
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
    cuts = tuple(_parse_cut(text.strip()) for text in re.split(separator, tail)) if at else ()
    if cuts and len(cuts) != len(devices) - 1:
        raise InputError(
            f"the split {spec!r} has {len(devices)} stage(s), which take {len(devices) - 1} "
            f"cut(s), but gives {len(cuts)}.",
            _FORM,
        )
    return devices, cuts


def _parse_cut(text: str) -> Cut:
    if match := re.fullmatch(r"(?i)layer\s*([0-9]{1,9})", text):
        return Cut(layer=int(match[1]))
    if match := re.fullmatch(r"(?is)tensor:(.+)", text):
        return Cut(tensor=match[1])
    raise InputError(
        f"{text!r} is not a cut.",
        f"Did you mean layer{text}?" if text.isdigit() else "",
        "A cut is layerN or tensor:NAME, and names the end of its stage.",
    )


def assign_cores(stages: Sequence[Sequence[str]], target: Target) -> list[tuple[str, ...]]:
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


def per_stage(option: str, value: T | str | Sequence[T] | None, count: int) -> list[str | None]:
    """Spread an option over the stages: one value for all, or one each, joined by colons."""
    if value is None:
        return [None] * count
    parts = value if isinstance(value, (list, tuple)) else str(value).split(":")
    if len(parts) not in (1, count):
        raise InputError(
            f"{option} gives {len(parts)} values, but the split has {count} stage(s).",
            "Give one value, or one for each stage joined by ':'.",
        )
    texts = [None if part is None else str(part).strip() for part in parts]
    return texts * (count // len(texts))


def whole_number(option: str, value: object, lowest: int, highest: int) -> int:
    text = str(value).strip()
    if not re.fullmatch(r"[0-9]{1,18}", text) or not lowest <= int(text) <= highest:
        raise InputError(
            f"{option} cannot be {value!r}.", f"Give a whole number from {lowest} to {highest}."
        )
    return int(text)
