"""An inspection as one self-contained HTML page. It has no script, and all names are escaped."""

from __future__ import annotations

from html import escape
from pathlib import Path
from typing import Iterator, Sequence

from jedic.bundle.report import Candidate
from jedic.files import StrPath, write_bytes
from jedic.ir.nodes import shape_text
from jedic.overwriting import refuse_foreign
from jedic.report.inspection import Inspection, LayerFacts
from jedic.wording import amount, counted, size

_ROW = 22  # pixels, as in page.css
_GUTTER = 120
_GENERATOR = '<meta name="generator" content="jedic">'
_LEGEND = {
    "native": "DLA",
    "rewritten": "DLA, after a rewrite",
    "gpu": "GPU",
    "cpu": "CPU",
}


def write_page(inspection: Inspection, path: StrPath) -> None:
    refuse_foreign(path, _GENERATOR.encode(), "a page")
    layers = inspection.layers
    total = sum(layer.macs for layer in layers)
    on_dla = sum(layer.macs for layer in layers if _colour(layer) in ("native", "rewritten"))
    placed = (
        f"split {inspection.report.split}" if inspection.stages else "where each layer could run"
    )
    summary = (
        f"{inspection.target}, {inspection.precision}, {placed}. {len(layers)} layers, "
        f"{amount(total)} multiply-adds, {on_dla / (total or 1):.0%} of them on the DLA. "
        "This is a prediction: the build on the board has the last word."
    )
    used = {_colour(layer) for layer in layers}
    legend = "".join(
        f'<span class="key {k}">{text}</span>' for k, text in _LEGEND.items() if k in used
    )
    headings = ("", "Layer", "Output", "Device", "Multiply-adds", "Crossing a cut after it")
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
{_GENERATOR}
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(inspection.model)}</title>
<style>{Path(__file__).with_name("page.css").read_text(encoding="utf-8")}</style>
<h1>{escape(inspection.model)}</h1>
<p>{escape(summary)}</p>
{"".join(_trade(inspection.report.candidates))}
<p>{legend}<span class="hint">Point at a row for its reason. A star marks a cheap cut.</span></p>
<div class="row head">{"".join(f"<span>{heading}</span>" for heading in headings)}</div>
<main>
<svg width="{_GUTTER}" height="{_ROW * len(layers)}" aria-hidden="true">
{"".join(_graph(layers))}
</svg>
{"".join(_rows(inspection))}
</main>
</html>
"""
    write_bytes(Path(path), page.encode("utf-8", "replace"))


def _trade(candidates: Sequence[Candidate]) -> Iterator[str]:
    """Draw what --precision auto could choose from: speed upwards, and loss to the right."""
    if not (points := [x for x in candidates if x.role]):
        return
    top, right = max(x.fps for x in points), max(x.loss or 0 for x in points) or 1
    yield '<figure><svg width="320" height="190" role="img" aria-label="Speed against loss">'
    yield '<path d="M20 10V170H310"/><text x="26" y="12">images/s</text>'
    yield '<text x="286" y="186">loss</text>'
    for number, point in enumerate(points, start=1):
        x, y = 20 + 270 * (point.loss or 0) / right, 170 - 140 * point.fps / top
        twins = sum((other.fps, other.loss) == (point.fps, point.loss) for other in points[:number])
        colour = "native" if number == 1 else "gpu"
        yield f'<circle class="{colour}" cx="{x:.0f}" cy="{y:.0f}" r="5"/>'
        yield f'<text x="{x + 9 * twins:.0f}" y="{y + 4:.0f}">{number}</text>'
    yield "</svg><ol>"
    for point in points:
        figures = f"{point.fps:.1f} images/s, loss {point.loss or 0:.4f}"
        text = f"{point.role}: {point.split} in {point.precision}; estimated {figures}"
        yield f"<li>{escape(text)}</li>"
    yield "</ol></figure>"


def _colour(layer: LayerFacts) -> str:
    if layer.devices is None:
        return "gpu" if layer.dla == "unsupported" else layer.dla
    if "dla" not in layer.devices:
        return "cpu" if "cpu" in layer.devices else "gpu"
    return "rewritten" if layer.dla == "rewritten" else "native"


def _graph(layers: Sequence[LayerFacts]) -> Iterator[str]:
    """Draw layers on a line, and longer edges as arcs that bulge with their length."""
    rows = {layer.index: row for row, layer in enumerate(layers)}
    x = _GUTTER - 12
    for layer in layers:
        for source in layer.sources:
            top, bottom = (_ROW * rows[index] + _ROW // 2 for index in (source, layer.index))
            bulge = x - min(round(22 * (rows[layer.index] - rows[source] - 1) ** 0.45), 140)
            yield f'<path d="M{x} {top}C{bulge} {top} {bulge} {bottom} {x} {bottom}"/>'
    for layer in layers:
        y = _ROW * rows[layer.index] + _ROW // 2
        yield f'<circle class="{_colour(layer)}" cx="{x}" cy="{y}" r="6"/>'


def _rows(inspection: Inspection) -> Iterator[str]:
    layers = inspection.layers
    most_work = max((layer.macs for layer in layers), default=0)
    most_bytes = max((layer.cut_bytes or 0 for layer in layers), default=0)
    cuts = (stage.layers[1] for stage in inspection.stages[:-1])
    ends = {max((x.index for x in layers if x.index <= cut), default=0) for cut in cuts}
    for layer in layers:
        colour = _colour(layer)
        crossing = ""
        if layer.cut_bytes is not None:
            star = " \u2605" if layer.index in inspection.cheapest_cuts else ""
            crossing = f"{size(layer.cut_bytes)}, {counted(layer.cut_tensors, 'tensor')}{star}"
        reason = layer.reason or "the DLA takes it as it is"
        tip = f"{layer.type} {layer.index} writes {layer.output}\n{layer.dla}: {reason}"
        yield (
            f'<div class="row {colour}{" end" if layer.index in ends else ""}" tabindex="0">'
            f"<span>{layer.index}</span>"
            f"<span>{escape(layer.type)}</span>"
            f"<span>{shape_text(layer.output_shape)}</span>"
            f'<span class="device">{escape(layer.devices or _LEGEND[colour])}</span>'
            + _bar("work", layer.macs, most_work, amount(layer.macs) if layer.macs else "")
            + _bar("bytes", layer.cut_bytes or 0, most_bytes, crossing)
            + f'<div class="tip" role="tooltip">{escape(tip)}</div></div>\n'
        )


def _bar(kind: str, value: int, largest: int, label: str) -> str:
    return f'<span class="bar {kind}" style="--share:{value / (largest or 1):.1%}">{label}</span>'
