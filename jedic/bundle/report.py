"""What the compiler did and measured, as a manifest keeps it. A new field needs a default."""

from __future__ import annotations

from typing import Any, Dict, List, Optional, Tuple

import msgspec

from jedic.mapping import Precision


class Move(msgspec.Struct, kw_only=True):
    """Layers that run on another device than the split asked for."""

    layers: List[int]
    to: str
    reason: str


class PrecisionFallback(msgspec.Struct, kw_only=True):
    """Layers that run in a wider type than their stage's."""

    layers: List[int]
    to: Precision
    reason: str


class Rewrite(msgspec.Struct, kw_only=True):
    name: str
    layers: List[int]
    max_error: Optional[float] = None  # of one approximated activation; None if it is exact


class Accuracy(msgspec.Struct, kw_only=True):
    """The quantized model against the float one, simulated on ONNX Runtime."""

    measure: str
    float_score: Optional[float]  # signal-to-noise has none
    int8_score: float
    loss: float  # the score's fall, or the noise as a share of the signal
    samples: int
    held_out: bool  # whether the samples were kept out of the calibration that was judged
    worst_layers: List[int] = []
    interval: Optional[Tuple[float, float]] = None  # that holds the loss, 19 times in 20
    budget: Optional[float] = None  # the most loss that was allowed
    steadier: Optional[Accuracy] = None  # a second measure, where this one had too few samples


class LayerReport(msgspec.Struct, kw_only=True):
    index: int
    name: str
    device: str = ""
    precision: str = ""
    estimated_ms: float = 0.0  # of a batch, without what it takes to launch its stage and hand over
    sensitivity: Optional[float] = None  # the noise that INT8 causes, over the heads' variance


class Candidate(msgspec.Struct, kw_only=True):
    """A mapping that a search considered."""

    split: str
    streams: str
    fps: float
    latency_ms: float
    measured: bool = False
    precision: str = ""  # of each stage, joined by colons
    loss: Optional[float] = None  # in the accuracy check's measure; with --precision auto
    role: str = ""  # in that trade: "chosen", "most accurate", "fastest" or "GPU alone"


class Report(msgspec.Struct, kw_only=True):
    """What the compiler did and measured. The runtime does not depend on any of it."""

    split: str = ""  # as asked for, with the cuts that it resolved to
    cuts: List[str] = []  # each cut in words
    error: Optional[float] = None  # of the worst part of any output or probe (relative L2)
    compared_with: str = "the source model"  # what `error` is measured against, in words
    rewrites: List[Rewrite] = []
    moves: List[Move] = []
    lifts: List[PrecisionFallback] = []
    calibration: Optional[str] = None  # where the INT8 ranges came from, in words
    accuracy: Optional[Accuracy] = None
    warnings: List[str] = []
    estimated_fps: Optional[float] = None
    estimated_fps_range: Optional[Tuple[float, float]] = None  # that holds it four times in five
    estimated_host_fps: Optional[float] = None  # of pre- and post-processing alone
    estimated_end_to_end_fps: Optional[float] = None  # the lower of that and the devices' rate
    estimated_embedded_fps: Optional[float] = None  # the same, if --embed were added
    estimated_loads: Dict[str, float] = {}  # the ms for which a batch occupies each device
    estimated_gpu_only_fps: Optional[float] = None
    estimated_latency_ms: Optional[float] = None
    bottleneck: Optional[str] = None
    advice: List[str] = []  # on what would be faster
    candidates: List[Candidate] = []
    layers: List[LayerReport] = []


class Provenance(msgspec.Struct, kw_only=True):
    """What a bundle was made from. Files go by their names, without their folders."""

    model_sha256: str
    calibration_sha256: Optional[str]
    recipe_sha256: str  # as it was written
    options: Dict[str, Any]  # those that were given
    versions: Dict[str, str]
