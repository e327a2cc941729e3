"""The file that `jedic tune` keeps. A new field needs a default, so that older files still open."""

from __future__ import annotations

import hashlib
import json
from itertools import repeat
from pathlib import Path
from typing import Collection, Dict, List, Literal, Optional, Tuple

import msgspec
from typing_extensions import Annotated

from jedic import __version__, limits
from jedic.bundle.manifest import Workers
from jedic.errors import InputError, listed
from jedic.files import write_bytes
from jedic.ir import Graph
from jedic.mapping import Assignment, Precision, Split, parse_split
from jedic.targets import Target
from jedic.text import require_file

FORMAT = 1

DeviceKind = Literal["gpu", "dla", "cpu"]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Positive = Annotated[float, msgspec.Meta(ge=1e-9, le=1e9)]
Share = Annotated[float, msgspec.Meta(ge=0, lt=1)]
LayerNumber = Annotated[int, msgspec.Meta(ge=0, le=limits.LAYERS)]
Build = Tuple[Split, Tuple[Precision, ...]]

_WHAT = "a profile from jedic tune"


class Setting(msgspec.Struct, frozen=True, omit_defaults=True):
    """All that `tune` chooses."""

    split: Split
    streams: Tuple[Annotated[int, msgspec.Meta(ge=1, le=limits.STREAMS)], ...]
    buffers: Annotated[int, msgspec.Meta(ge=1, le=limits.BUFFERS)]
    pre_workers: Workers
    post_workers: Workers
    precisions: Tuple[Precision, ...] = ()  # of each stage, where they are not the study's

    def __post_init__(self) -> None:
        devices, cuts = self.split.devices, self.split.cuts
        unnamed = any("dla" in stage for stage in devices)
        counts = {len(devices), len(cuts) + 1, len(self.streams), len(self.precisions or devices)}
        if unnamed or len(counts) > 1:
            raise ValueError("a setting must name each stage's cores, end and streams")

    def stages(self, precision: Precision) -> tuple[Assignment, ...]:
        rows = zip(self.split.devices, self.precisions or repeat(precision), self.streams)
        return tuple(Assignment(each, precision=own, streams=n) for each, own, n in rows)

    @property
    def build(self) -> Build:
        """The part that needs a compilation. The rest is a matter of the manifest."""
        return self.split, self.precisions


class Trial(msgspec.Struct, kw_only=True):
    """One run of a setting, with pre- and post-processing and all devices at work."""

    setting: Setting
    fps: Positive
    p50_ms: Amount
    p99_ms: Amount
    batch: Annotated[int, msgspec.Meta(ge=1, le=limits.TENSOR_ELEMENTS)] = 1
    host_bound: bool = False  # by pre- or post-processing
    joules: Optional[Amount] = None  # for each image


class StageTime(msgspec.Struct, kw_only=True):
    """How long one batch takes in a stage while nothing else runs."""

    device: DeviceKind
    layers: Tuple[LayerNumber, LayerNumber]  # first and last
    ms: Positive


class Corrections(msgspec.Struct, kw_only=True):
    """What the measurements say in the cost model's terms."""

    layer_ms: Dict[DeviceKind, List[Amount]] = {}  # not factors, so they outlast a cost model
    hand_over: Dict[DeviceKind, Tuple[Amount, Amount]] = {}  # factors for launch and reformat
    contention: Optional[Share] = None
    overlap: Optional[Share] = None


class Study(msgspec.Struct, kw_only=True):
    """What was measured for one network on one machine."""

    model: str
    network: str  # see `fingerprint`
    target: str
    precision: Precision
    conditions: str = ""  # a digest of whatever else the speed depends on
    stage_times: Dict[Split, List[StageTime]] = {}
    trials: List[Trial] = []
    corrections: Corrections = msgspec.field(default_factory=Corrections)


class _File(msgspec.Struct, kw_only=True):
    format: Annotated[int, msgspec.Meta(ge=1)]
    jedic: str
    studies: List[Study]


def fingerprint(simplified: Graph) -> str:
    """Return a digest of a network's shape. Weights do not change its speed."""
    shapes = [[int(size) for size in tensor.shape] for tensor in simplified.inputs]
    layers = [(layer.type, int(layer.macs)) for layer in simplified.layers]
    return hashlib.sha256(json.dumps([shapes, layers]).encode()).hexdigest()[:16]


def read_studies(path: Path) -> list[Study]:
    again = "Copy it again, or delete it and run: jedic tune MODEL"
    require_file(path, _WHAT)
    try:
        fields = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON, so not {_WHAT}: {error}.", again) from None
    if not isinstance(fields, dict) or "studies" not in fields:
        raise InputError(f"{path} is not {_WHAT}.", "Give the x.profile.json that it writes.")
    if isinstance(version := fields.get("format"), int) and version > FORMAT:
        raise InputError(
            f"{path} has profile format {version}, which is newer than this jedic reads "
            f"(up to {FORMAT}).",
            "Upgrade jedic.",
        )
    try:
        studies = msgspec.convert(fields, _File, dec_hook=_read_split).studies
        for study in studies:  # on Python 3.8, msgspec leaves keys as text
            study.stage_times = {_read_split(Split, k): v for k, v in study.stage_times.items()}
        msgspec.json.encode(studies, enc_hook=str)  # JSON can spell text that is no Unicode
    except (msgspec.ValidationError, ValueError) as error:
        raise InputError(f"the profile {path} is damaged: {error}.", again) from None
    return studies


def _read_split(kind: type, text: object) -> Split:
    try:
        return parse_split(str(text))
    except InputError as error:
        raise ValueError(error.message.rstrip(".")) from None


def write_studies(path: Path, studies: list[Study]) -> None:
    text = msgspec.json.encode(
        _File(format=FORMAT, jedic=__version__, studies=studies), enc_hook=str
    )
    write_bytes(path, msgspec.json.format(text, indent=1) + b"\n")


def find_study(path: Path, simplified: Graph, target: Target, precisions: Collection[str]) -> Study:
    """Return the latest study of this network on this board, whatever its TensorRT."""
    studies, network = read_studies(path), fingerprint(simplified)
    ours = [study for study in studies if study.network == network]
    for study in reversed(ours):
        if study.target.partition("@")[0] == target.name and study.precision in precisions:
            if {len(ms) for ms in study.corrections.layer_ms.values()} - {len(simplified.layers)}:
                raise InputError(
                    f"the profile {path} is damaged: its times are not one for each layer.",
                    "Copy it again, or run jedic tune again.",
                )
            return study
    if not ours:
        others = listed(dict.fromkeys(study.model for study in studies)) or "nothing"
        raise InputError(
            f"{path} has no measurements of {simplified.name} at this input size and batch; it "
            f"has those of {others}.",
            "Give the options that jedic tune was given, or tune this model.",
        )
    raise InputError(
        f"{path} has no measurements for target {target.name} in {listed(sorted(precisions))}.",
        f"For those that it has, use: --target {ours[-1].target} --precision {ours[-1].precision}",
    )
