"""What a comparison found, as data, as text and as a page."""

from __future__ import annotations

import base64
import math
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any, Iterator, Sequence

import cv2
import numpy as np

from jedic.apps import Image
from jedic.apps.images import read_image
from jedic.apps.results import Detections, Result
from jedic.apps.results.detections import CONFIDENT
from jedic.bundle.reader import Bundle
from jedic.comparison.diagnosis import Divergence
from jedic.comparison.layer_noise import IN_FLOAT
from jedic.comparison.measuring import Difference, Measurements
from jedic.comparison.sides import Side
from jedic.errors import listed
from jedic.files import StrPath
from jedic.ir import Graph
from jedic.report import notebook
from jedic.report.inspection import inspect_any
from jedic.report.page import Figure, page, write_page
from jedic.report.tables import Hint, Table, Text
from jedic.wording import counted, shortened

_LAYER_ROWS, _OTHER_ROWS = 6, 3  # that leave the whole on one screen
_IMAGES = 4
_DESCRIBED = 34  # characters of a result in a table
_DRAWN_WIDTH = 480


@dataclass(frozen=True)
class OutputRow:
    name: str
    snr_db: float
    largest_error: float | None  # None if only one side has a NaN or an infinity


@dataclass(frozen=True)
class LayerRow:
    index: int
    name: str
    type: str
    snr_db: float  # of its result, with all that earlier layers have added
    sensitivity: float | None  # as in a bundle's report, but on these inputs


@dataclass(frozen=True)
class StageRow:
    """An output of a stage that ran on its devices, against the other side's tensor."""

    bundle: str
    stage: int
    device: str
    tensor: str
    snr_db: float
    simulated_snr_db: float


@dataclass(frozen=True)
class ImageRow:
    name: str
    agreement: float | None
    snr_db: float | None  # of its worst output
    a: str  # each side's result, in words
    b: str


@dataclass(frozen=True, repr=False)
class Comparison:
    """`a` is the reference. Each public field is a key of `jedic compare --json`."""

    a: str
    b: str
    samples: int
    unreadable: int
    on_devices: list[str]  # the bundles whose plans ran; all else ran on ONNX Runtime
    measure: str | None
    agreement: float | None  # None if they have no results, and share no output
    first_layer: int | None
    cause: str
    flags: str | None
    worst_layers: list[int]
    outputs: list[OutputRow]
    unpaired_outputs: list[str]  # that have no counterpart of their shape
    stages: list[StageRow]
    images: list[ImageRow]
    layers: list[LayerRow]
    _subject: Graph | Bundle = field(compare=False)  # whose layers those are
    _worst: Sequence[Difference] = field(compare=False)
    _names: Sequence[Sequence[str]] = field(compare=False)  # of each side's classes

    @classmethod
    def of(
        cls,
        found: Measurements,
        divergence: Divergence,
        on_devices: Sequence[bool],
        unreadable: int,
    ) -> Comparison:
        sides, scores = found.sides, found.scores()
        names = {layer.index: layer.name for layer in found.suspect.manifest.report.layers}
        measure = min(scores, key=scores.__getitem__, default=None)
        worst = [
            x
            for x in sorted(found.worst[:_IMAGES])
            if x.agreement < 1 or (found.outputs and x.snr_db < IN_FLOAT)
        ]
        return cls(
            a=sides[0].name,
            b=sides[1].name,
            samples=found.frames,
            unreadable=unreadable,
            on_devices=[side.name for side, ran in zip(sides, on_devices) if ran],
            measure=measure,
            agreement=scores.get(measure or ""),
            first_layer=divergence.layer,
            cause=divergence.cause,
            flags=divergence.flags,
            worst_layers=divergence.layers,
            outputs=[
                OutputRow(name, noise.snr_db, largest if math.isfinite(largest) else None)
                for (name, noise), largest in zip(
                    found.outputs.items(), found.largest_errors.values()
                )
            ],
            unpaired_outputs=found.unpaired,
            stages=[
                StageRow(
                    sides[side].name,
                    stage,
                    "+".join(sides[side].manifest.stages[stage].devices),
                    tensor,
                    *(noise.snr_db for noise in noises),
                )
                for (side, stage, tensor), noises in found.edges.items()
            ],
            images=[
                ImageRow(
                    x.frame.name + ("" if x.frame.number is None else f", frame {x.frame.number}"),
                    x.agreement if found.results.scores() or found.invented else None,
                    x.snr_db if found.outputs else None,
                    *map(_in_words, x.results, sides),
                )
                for x in worst
            ],
            layers=[
                LayerRow(
                    x.index,
                    names.get(x.index, x.name),
                    x.type,
                    noise.snr_db,
                    divergence.sensitivity.get(x.index),
                )
                for (x, _, _), noise in zip(found.pairs, found.layers.values())
            ],
            _subject=found.suspect.source,
            _worst=worst,
            _names=[side.app.names for side in sides],
        )

    def to_json(self) -> dict[str, Any]:
        own = {x.name: getattr(self, x.name) for x in fields(self) if x.compare}
        rows = {key: [*map(asdict, own[key])] for key in ("outputs", "stages", "images", "layers")}
        return {**own, **rows}

    def save_page(self, path: StrPath) -> None:
        write_page(path, self._page())

    def __repr__(self) -> str:
        return "\n".join(self._verdict())

    def _repr_html_(self) -> str:
        return notebook.framed(self._page())

    def text(self, *, every: bool = False) -> Text:
        """Lead with the verdict. Without `every`, each table has only its most telling rows."""
        yield from self._summary(every=every)
        if layers := self.layers if every else self._telling_layers():
            yield Table(
                [">layer", "type", ">SNR dB", "name"],
                [[x.index, x.type, f"{x.snr_db:.1f}", x.name] for x in layers],
            )
        if images := self.images[: None if every else _OTHER_ROWS]:
            yield Table(
                ["differs most", ">agreement", ">SNR dB", "A", "B"],
                [
                    [
                        x.name if every else Path(x.name).name,
                        "" if x.agreement is None else f"{x.agreement:.2f}",
                        "" if x.snr_db is None else f"{x.snr_db:.1f}",
                        *(text if every else shortened(text, _DESCRIBED) for text in (x.a, x.b)),
                    ]
                    for x in images
                ],
            )
        if len(layers) < len(self.layers):
            yield Hint(f"--all lists the {len(self.layers)} layers; --html FILE draws them.")

    def _verdict(self) -> Iterator[str]:
        subject = f"{self.b} against {self.a}, on {counted(self.samples, 'sample')}"
        if self.agreement is None:
            yield f"{subject}: there is no result or output by which to measure agreement."
        else:
            yield f"{subject}: {self.measure} {self.agreement:.4f}, where 1 is the same."
        if self.first_layer is not None:
            named = (f" ({x.type} {x.name})" for x in self.layers if x.index == self.first_layer)
            yield f"They diverge at layer {self.first_layer}{next(named, '')}."
        yield self.cause
        if self.flags is not None:
            yield f"To fix it, compile with: {self.flags}"

    def _summary(self, *, every: bool) -> Text:
        yield from self._verdict()
        if self.on_devices:
            yield "Results and stages are measured on the plans, and layers simulated on the CPU."
        elif isinstance(self._subject, Bundle) and self._subject.manifest.target != "cpu":
            yield "This is simulated on the CPU, with FP16 as float. On the board, the plans run."
        most = None if every else _OTHER_ROWS
        if outputs := sorted(self.outputs, key=lambda output: output.snr_db)[:most]:
            yield Table(
                ["output", ">SNR dB", ">largest error"],
                [
                    [
                        x.name,
                        f"{x.snr_db:.1f}",
                        f"{math.inf if x.largest_error is None else x.largest_error:.3g}",
                    ]
                    for x in outputs
                ],
            )
        if self.unpaired_outputs and self.first_layer is not None:  # or the cause has said so
            yield f"Only one side has an output like {listed(self.unpaired_outputs)}."
        by_error = sorted(self.stages, key=lambda edge: -edge.snr_db)
        of_each = {(edge.bundle, edge.stage): edge for edge in by_error}  # the worst is last
        if edges := [x for x in self.stages if every or x is of_each[x.bundle, x.stage]]:
            yield Table(
                ["bundle", ">stage", "device", "tensor", ">SNR dB", ">simulated"],
                [[*astuple(x)[:4], f"{x.snr_db:.1f}", f"{x.simulated_snr_db:.1f}"] for x in edges],
            )

    def _telling_layers(self) -> list[LayerRow]:
        """Return those around the divergence, the blamed and the last, and others from all over."""
        places = {layer.index: place for place, layer in enumerate(self.layers)}
        blamed = [places[x] for x in (self.first_layer, *self.worst_layers) if x in places]
        spread = np.linspace(len(places) - 1, 0, _LAYER_ROWS).round().astype(int).tolist()
        wanted = [*blamed[:1], *(x - 1 for x in blamed[:1]), spread[0], *blamed[1:], *spread]
        chosen = [place for place in dict.fromkeys(wanted) if 0 <= place < len(places)]
        return [self.layers[place] for place in sorted(chosen[:_LAYER_ROWS])]

    def _page(self) -> str:
        found = {x.index: {"snr_db": x.snr_db} for x in self.layers}
        for layer in (x for x in self.layers if x.sensitivity is not None):
            found[layer.index]["sensitivity"] = layer.sensitivity or 0
        figures = [
            Figure(
                Path(row.name).name,
                [*zip((f"A: {row.a}", f"B: {row.b}"), _drawn(each, self._names))],
            )
            for row, each in zip(self.images, self._worst)
            if not isinstance(each.frame.content, dict)
        ]
        title, summary = f"{self.b} against {self.a}", self._summary(every=False)
        return page(title, summary, inspect_any(self._subject), found, self.first_layer, figures)


def _shown(result: Any) -> Any:
    """Detections were kept down to a low score, which AP needs and a person does not."""
    return result[result.scores >= CONFIDENT] if isinstance(result, Detections) else result


def _in_words(result: Any, side: Side) -> str:
    return _shown(result).describe(side.app.names) if isinstance(result, Result) else ""


def _drawn(difference: Difference, names: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield each side's result on the image, as a JPEG in base64."""
    content = difference.frame.content
    pixels = (content if isinstance(content, Image) else read_image(content)).pixels
    for result, own in zip(difference.results, names):
        canvas = _shown(result).draw(pixels, own) if isinstance(result, Result) else pixels
        scale = min(_DRAWN_WIDTH / max(canvas.shape[:2]), 1)
        size = [max(round(side * scale), 1) for side in canvas.shape[1::-1]]
        small = cv2.resize(canvas, size, interpolation=cv2.INTER_AREA)
        yield base64.b64encode(cv2.imencode(".jpg", small)[1].tobytes()).decode()
